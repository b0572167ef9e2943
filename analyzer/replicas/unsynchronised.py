"""Gradients that DistributedDataParallel should have averaged and did not, sorted by cause."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ranktrace._analyzer.events import Event
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.remembering import remembered
from ranktrace._analyzer.replicas.ddp_passes import Pass, passes
from ranktrace._analyzer.replicas.drift import Drift, drifts
from ranktrace._analyzer.replicas.moments import Moment
from ranktrace._analyzer.run import Run
from ranktrace._analyzer.steps import Ending
from ranktrace._analyzer.words import percent
from ranktrace._tracer.format.vocabulary import Kind, Role


class Cause(Enum):
    BYPASSED = auto()
    NO_SYNC = auto()
    UNKNOWN_PARAMETER = auto()
    FROZEN_PARAMETER = auto()
    CHANGED_AFTERWARDS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Unsynchronised:
    """The first time that one cause left one model's gradients unequal."""

    cause: Cause
    drift: Drift
    moment: Moment
    tensors: list[str]
    rank: Rank  # the one that shows `culprit`
    culprit: Pass

    @property
    def step(self) -> int:
        return self.culprit.backward.step

    @property
    def ranks(self) -> list[int]:
        return list(self.moment.sightings)

    @property
    def consequence(self) -> str:
        count, total = len(self.tensors), self.moment.difference.compared
        verb = "differs" if count == 1 else "differ"
        gradients = f"As a result {count} of {total} gradients {verb} from step {self.moment.step}"
        if weights := self.drift.latest_weights:
            step = min(weights.step, self.rank.step_count - 1)
            apart = percent(weights.difference.distance)
            return f"{gradients}, and the weights are {apart} apart by step {max(step, 0)}."
        return f"{gradients}, by {percent(self.moment.difference.distance)}."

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


def unsynchronised(run: Run, *causes: Cause) -> list[Unsynchronised]:
    return [each for each in _all_unsynchronised(run) if not causes or each.cause in causes]


@remembered
def _all_unsynchronised(run: Run) -> list[Unsynchronised]:
    has_ddp = any(rank.of_kind(Kind.DDP_WRAP) for rank in run.ranks.values())
    return [found for drift in drifts(run) if has_ddp for found in _first_of_each_cause(drift)]


def _first_of_each_cause(drift: Drift) -> Iterator[Unsynchronised]:
    histories: dict[int, tuple[list[Pass], Iterator[Pass]]] = {}  # those so far, and the rest
    reported: set[Cause] = set()
    explained: set[str] = set()
    for moment in drift.unexplained:
        if moment.is_of_weights or moment.differs_only_in(explained):
            continue
        if not (names := [name for name in moment.difference.tensors if name not in explained]):
            continue
        for number, (rank, event, reading) in moment.sightings.items():
            if number not in histories:
                histories[number] = [], passes(rank, reading.owner)
            (history, rest), end = histories[number], event.position(moment.role)
            while (not history or history[-1].backward.seq <= end) and (one := next(rest, None)):
                history.append(one)
            index = bisect.bisect(history, end, key=lambda each: each.backward.seq) - 1
            # A communication hook decides for itself what the ranks share.
            if index < 0 or any(call.details["hook"] for call in history[index].wrapper_calls):
                continue
            by_cause: dict[Cause, list[str]] = {}
            for name in names:
                by_cause.setdefault(_cause(history[index], name, moment), []).append(name)
            for cause, affected in by_cause.items():
                if cause not in reported and not explained.issuperset(affected):
                    first = _earliest(history, index, cause, affected[0], moment)
                    yield Unsynchronised(cause, drift, moment, affected, rank, first)
                reported.add(cause)
                explained.update(affected)


def _cause(last: Pass, name: str, moment: Moment) -> Cause:
    if not last.wrapper_calls:
        return Cause.OTHER if last.all_reduces and not last.forwards else Cause.BYPASSED
    call = last.wrapper_calls[-1].details
    if not call["sync"]:
        return Cause.NO_SYNC
    if name in call["unknown"]:
        return Cause.UNKNOWN_PARAMETER
    if call["frozen"] and not last.wrap.details["find_unused_parameters"]:
        return Cause.FROZEN_PARAMETER
    return Cause.CHANGED_AFTERWARDS if left_backward_equal(name, moment) else Cause.OTHER


def left_backward_equal(name: str, moment: Moment) -> bool:
    hashes = set()
    for rank, event, reading in moment.sightings.values():
        end, key = event.position(moment.role), (reading.owner, name)
        backwards = [e for e in rank.steps[event.step].of_kind(Kind.BACKWARD) if e.seq < end]
        gradient = backwards[-1].tensors(Role.GRADIENT).get(key) if backwards else None
        hashes.add(gradient.hash if gradient else None)
    return len(hashes) == 1 and None not in hashes


def _earliest(history: list[Pass], index: int, cause: Cause, name: str, moment: Moment) -> Pass:
    """A loss scaler may have skipped the first steps that had the fault."""
    first = history[index]
    for earlier in reversed(history[:index]):
        step = earlier.backward.step
        if step == first.backward.step:
            continue
        if _was_applied_by_all(step, moment) or _cause(earlier, name, moment) != cause:
            break
        first = earlier
    return first if cause not in (Cause.OTHER, Cause.CHANGED_AFTERWARDS) else history[index]


def _was_applied_by_all(step: int, moment: Moment) -> bool:
    ranks = [sighting.rank for sighting in moment.sightings.values()]
    return all(step >= r.step_count or r.steps[step].ending != Ending.SKIPPED for r in ranks)
