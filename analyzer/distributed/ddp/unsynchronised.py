"""Gradients that DistributedDataParallel should have averaged and did not, sorted by cause."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ranktrace._analyzer.distributed.ddp.backward_passes import DdpBackward, ddp_backwards
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift, replica_drifts
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import percent
from ranktrace._tracer.format.vocabulary import Kind, Role


class UnsyncedCause(Enum):
    BYPASSED = auto()
    NO_SYNC = auto()
    UNKNOWN_PARAMETER = auto()
    FROZEN_PARAMETER = auto()
    CHANGED_AFTERWARDS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class UnsyncedGradients:
    """The first time that one cause left one model's gradients unequal."""

    cause: UnsyncedCause
    drift: ReplicaDrift
    point: SyncPoint
    tensors: list[str]
    rank: Rank  # the one that shows `culprit`
    culprit: DdpBackward

    @property
    def step(self) -> int:
        return self.culprit.backward.step

    @property
    def ranks(self) -> list[int]:
        return list(self.point.by_rank)

    @property
    def consequence(self) -> str:
        count, total = len(self.tensors), self.point.difference.compared
        verb = "differs" if count == 1 else "differ"
        gradients = f"As a result {count} of {total} gradients {verb} from step {self.point.step}"
        if weights := self.drift.latest_weights:
            step = min(weights.step, self.rank.step_count - 1)
            apart = percent(weights.difference.distance)
            return f"{gradients}, and the weights are {apart} apart by step {max(step, 0)}."
        return f"{gradients}, by {percent(self.point.difference.distance)}."

    def changes(self, names: list[str], *kinds: str) -> list[Event]:
        """The calls that froze, unfroze or added some of these parameters after the wrap."""
        return [
            change
            for change in reversed(self.rank.of_kind(Kind.PARAMETERS_CHANGED))
            if self.culprit.wrap.seq < change.seq < self.culprit.backward.seq
            and change.subject == self.culprit.wrap.details["model"]
            and change.details["change"] in kinds
            and not set(names).isdisjoint(change.details["names"])
        ]


def unsynced_gradients(run: Run, *causes: UnsyncedCause) -> list[UnsyncedGradients]:
    return [each for each in _all_unsynchronised(run) if not causes or each.cause in causes]


@cached
def _all_unsynchronised(run: Run) -> list[UnsyncedGradients]:
    has_ddp = any(rank.of_kind(Kind.DDP_WRAP) for rank in run.ranks.values())
    return [
        found for drift in replica_drifts(run) if has_ddp for found in _first_of_each_cause(drift)
    ]


def _first_of_each_cause(drift: ReplicaDrift) -> Iterator[UnsyncedGradients]:
    histories: dict[
        int, tuple[list[DdpBackward], Iterator[DdpBackward]]
    ] = {}  # those so far, and the rest
    reported: set[UnsyncedCause] = set()
    explained: set[str] = set()
    for point in drift.unexplained:
        if point.is_of_weights or point.differs_only_in(explained):
            continue
        if not (names := [name for name in point.difference.tensors if name not in explained]):
            continue
        for number, (rank, event, reading) in point.by_rank.items():
            if number not in histories:
                histories[number] = [], ddp_backwards(rank, reading.owner)
            (history, rest), end = histories[number], event.position(point.role)
            while (not history or history[-1].backward.seq <= end) and (one := next(rest, None)):
                history.append(one)
            index = bisect.bisect(history, end, key=lambda each: each.backward.seq) - 1
            # A communication hook decides for itself what the ranks share.
            if index < 0 or any(call.details["hook"] for call in history[index].wrapper_calls):
                continue
            by_cause: dict[UnsyncedCause, list[str]] = {}
            for name in names:
                by_cause.setdefault(_cause(history[index], name, point), []).append(name)
            for cause, affected in by_cause.items():
                if cause not in reported and not explained.issuperset(affected):
                    first = _earliest(history, index, cause, affected[0], point)
                    yield UnsyncedGradients(cause, drift, point, affected, rank, first)
                reported.add(cause)
                explained.update(affected)


def _cause(last: DdpBackward, name: str, point: SyncPoint) -> UnsyncedCause:
    if not last.wrapper_calls:
        return (
            UnsyncedCause.OTHER
            if last.all_reduces and not last.forwards
            else UnsyncedCause.BYPASSED
        )
    call = last.wrapper_calls[-1].details
    if not call["sync"]:
        return UnsyncedCause.NO_SYNC
    if name in call["unknown"]:
        return UnsyncedCause.UNKNOWN_PARAMETER
    if call["frozen"] and not last.wrap.details["find_unused_parameters"]:
        return UnsyncedCause.FROZEN_PARAMETER
    return (
        UnsyncedCause.CHANGED_AFTERWARDS
        if left_backward_equal(name, point)
        else UnsyncedCause.OTHER
    )


def left_backward_equal(name: str, point: SyncPoint) -> bool:
    hashes = set()
    for rank, event, reading in point.by_rank.values():
        end, key = event.position(point.role), (reading.owner, name)
        backwards = [e for e in rank.steps[event.step].of_kind(Kind.BACKWARD) if e.seq < end]
        gradient = backwards[-1].tensors(Role.GRADIENT).get(key) if backwards else None
        hashes.add(gradient.hash if gradient else None)
    return len(hashes) == 1 and None not in hashes


def _earliest(
    history: list[DdpBackward], index: int, cause: UnsyncedCause, name: str, point: SyncPoint
) -> DdpBackward:
    """A loss scaler may have skipped the first steps that had the fault."""
    first = history[index]
    for earlier in reversed(history[:index]):
        step = earlier.backward.step
        if step == first.backward.step:
            continue
        if _was_applied_by_all(step, point) or _cause(earlier, name, point) != cause:
            break
        first = earlier
    return (
        first
        if cause not in (UnsyncedCause.OTHER, UnsyncedCause.CHANGED_AFTERWARDS)
        else history[index]
    )


def _was_applied_by_all(step: int, point: SyncPoint) -> bool:
    ranks = [replica.rank for replica in point.by_rank.values()]
    return all(step >= r.step_count or r.steps[step].ending != StepEnding.SKIPPED for r in ranks)
