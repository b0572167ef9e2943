"""Finds the gradients that DistributedDataParallel should have averaged and did not, and why.

Each cause has a rule that reports it, such as `ddp-wrapper-bypassed`.
"""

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
    """Why DDP left a parameter's gradients unequal."""

    BYPASSED = auto()  # the program called the model, and not its wrapper
    NO_SYNC = auto()  # the last backward before the update ran under `no_sync`
    UNKNOWN_PARAMETER = auto()  # it was added or unfrozen after the wrap
    FROZEN_PARAMETER = auto()  # DDP waits for another parameter, which was frozen after the wrap
    CHANGED_AFTERWARDS = auto()  # they were still equal when backward returned
    OTHER = auto()


@dataclass(frozen=True)
class UnsyncedGradients:
    """The first time that one cause left one model's gradients unequal."""

    cause: UnsyncedCause
    drift: ReplicaDrift
    point: SyncPoint  # where they were first seen to differ
    tensors: list[str]
    rank: Rank  # the one that ran `culprit`
    culprit: DdpBackward

    @property
    def step(self) -> int:
        return self.culprit.backward.step

    @property
    def ranks(self) -> list[int]:
        return self.point.ranks

    @property
    def consequence(self) -> str:
        """A sentence about how far apart the replicas got."""
        count = len(self.tensors)
        total = self.point.difference.compared
        verb = "differs" if count == 1 else "differ"
        gradients = f"As a result {count} of {total} gradients {verb} from step {self.point.step}"
        weights = self.drift.latest_weights
        if weights is None:
            return f"{gradients}, by {percent(self.point.difference.distance)}."
        step = max(min(weights.step, self.rank.step_count - 1), 0)
        apart = percent(weights.difference.distance)
        return f"{gradients}, and the weights are {apart} apart by step {step}."

    def changes(self, names: list[str], *kinds: str) -> list[Event]:
        """Return the calls since the wrap that changed some of these parameters, the last first.

        `kinds` are the wanted values of their detail `change`, such as freezing or adding.
        """
        found = []
        for change in reversed(self.rank.of_kind(Kind.PARAMETERS_CHANGED)):
            is_since_wrap = self.culprit.wrap.seq < change.seq < self.culprit.backward.seq
            if not is_since_wrap or change.subject != self.culprit.model:
                continue
            if change.details["change"] in kinds and set(names) & set(change.details["names"]):
                found.append(change)
        return found


def unsynced_gradients(run: Run, *causes: UnsyncedCause) -> list[UnsyncedGradients]:
    """Return the first case of each of these causes for each model; of all, if none is named."""
    return [found for found in _all_unsynced(run) if not causes or found.cause in causes]


def left_backward_equal(name: str, point: SyncPoint) -> bool:
    """Return whether all ranks had the same gradient after their last backward before `point`."""
    hashes = set()
    for rank, event, reading in point.by_rank.values():
        end = event.position(point.role)
        backwards = [
            each for each in rank.steps[event.step].of_kind(Kind.BACKWARD) if each.seq < end
        ]
        if not backwards:
            return False
        gradient = backwards[-1].tensors(Role.GRADIENT).get((reading.owner, name))
        if gradient is None:
            return False
        hashes.add(gradient.hash)
    return len(hashes) == 1


class _BackwardHistory:
    """A rank's backward passes of one model, read only as far as they are asked for."""

    def __init__(self, rank: Rank, model: str) -> None:
        self._read: list[DdpBackward] = []
        self._unread = ddp_backwards(rank, model)

    def up_to(self, seq: int) -> list[DdpBackward]:
        """Return those that began no later than a sequence number."""
        count = self._count_up_to(seq)
        return self._read[:count]

    def last_up_to(self, seq: int) -> DdpBackward | None:
        """Return the last of `up_to(seq)`, without copying a list that grows with the run."""
        count = self._count_up_to(seq)
        return self._read[count - 1] if count else None

    def _count_up_to(self, seq: int) -> int:
        while not self._read or self._read[-1].backward.seq <= seq:
            following = next(self._unread, None)
            if following is None:
                break
            self._read.append(following)
        return bisect.bisect(self._read, seq, key=lambda each: each.backward.seq)


@cached
def _all_unsynced(run: Run) -> list[UnsyncedGradients]:
    if not any(rank.of_kind(Kind.DDP_WRAP) for rank in run.ranks.values()):
        return []
    found: list[UnsyncedGradients] = []
    for drift in replica_drifts(run):
        found += _first_of_each_cause(drift)
    return found


def _first_of_each_cause(drift: ReplicaDrift) -> Iterator[UnsyncedGradients]:
    histories: dict[int, _BackwardHistory] = {}
    reported: set[UnsyncedCause] = set()
    explained: set[str] = set()  # the parameters that have a cause
    for point in drift.unexplained:
        if point.is_of_weights or point.differs_only_in(explained):
            continue
        names = [name for name in point.difference.tensors if name not in explained]
        if not names:
            continue
        for number, (rank, event, reading) in point.by_rank.items():
            if number not in histories:
                histories[number] = _BackwardHistory(rank, reading.owner)
            position = event.position(point.role)
            last = histories[number].last_up_to(position)
            # A communication hook decides for itself what the ranks share.
            if last is None or any(call.details["hook"] for call in last.wrapper_calls):
                continue
            for cause, affected in _group_by_cause(last, names, point).items():
                if cause not in reported and not explained.issuperset(affected):
                    backwards = histories[number].up_to(position)
                    culprit = _earliest_with_cause(backwards, cause, affected[0], point)
                    yield UnsyncedGradients(cause, drift, point, affected, rank, culprit)
                reported.add(cause)
                explained.update(affected)


def _group_by_cause(
    last: DdpBackward, names: list[str], point: SyncPoint
) -> dict[UnsyncedCause, list[str]]:
    by_cause: dict[UnsyncedCause, list[str]] = {}
    for name in names:
        by_cause.setdefault(_cause(last, name, point), []).append(name)
    return by_cause


def _cause(last: DdpBackward, name: str, point: SyncPoint) -> UnsyncedCause:
    if not last.wrapper_calls:
        if last.all_reduces and not last.forwards:
            return UnsyncedCause.OTHER
        return UnsyncedCause.BYPASSED
    details = last.wrapper_calls[-1].details
    if not details["sync"]:
        return UnsyncedCause.NO_SYNC
    if name in details["unknown"]:
        return UnsyncedCause.UNKNOWN_PARAMETER
    if details["frozen"] and not last.wrap.details["find_unused_parameters"]:
        return UnsyncedCause.FROZEN_PARAMETER
    if left_backward_equal(name, point):
        return UnsyncedCause.CHANGED_AFTERWARDS
    return UnsyncedCause.OTHER


def _earliest_with_cause(
    backwards: list[DdpBackward], cause: UnsyncedCause, name: str, point: SyncPoint
) -> DdpBackward:
    """Go back from the last backward, since a loss scaler may have skipped the first bad steps."""
    earliest = backwards[-1]
    if cause in (UnsyncedCause.OTHER, UnsyncedCause.CHANGED_AFTERWARDS):
        return earliest
    for earlier in reversed(backwards):
        step = earlier.backward.step
        if step == earliest.backward.step:
            continue
        if _is_skipped_by_some(step, point) and _cause(earlier, name, point) == cause:
            earliest = earlier
        else:
            break
    return earliest


def _is_skipped_by_some(step: int, point: SyncPoint) -> bool:
    for rank, _, _ in point.by_rank.values():
        if step < rank.step_count and rank.steps[step].ending == StepEnding.SKIPPED:
            return True
    return False
