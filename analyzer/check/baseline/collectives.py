"""Finds collectives that are new or gone, for `synchronisation-changed` and `collectives-changed`.

Collectives are compared by what they do and by where in the step they come. Their sizes, and the
number of large ones, are left out, since those follow from the data and the number of ranks.
"""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change
from ranktrace._analyzer.check.baseline.invariants import FactChange, changed_step_facts
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Severity
from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS, REDUCING
from ranktrace._analyzer.trace.events import CollectiveEvent, Event
from ranktrace._analyzer.trace.index.collectives import POINT_TO_POINT
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind

# Small collectives of one pattern are counted up to this many repeats in a step.
_MAX_REPEATS = 8


class _StepPhase(StrEnum):
    """Where in a step a collective comes. The values are used in messages."""

    FORWARD = "in the forward pass"
    BEFORE_BACKWARD = "between forward and backward"
    BACKWARD = "during backward"
    BEFORE_UPDATE = "between backward and the update"
    OUTSIDE = "outside the forward and backward passes"


class CollectivePattern(NamedTuple):
    """What stays the same about a collective from step to step, and from run to run."""

    operation: str
    is_small: bool  # a few numbers, such as a count or a metric
    is_in_subgroup: bool
    phase: _StepPhase
    repeat: int = 0  # how many of the same pattern come before it in the step

    @property
    def is_synchronising(self) -> bool:
        """Whether it combines gradients, or values that gradients are computed from."""
        if self.phase in (_StepPhase.BACKWARD, _StepPhase.BEFORE_UPDATE):
            return True
        return self.operation.startswith(REDUCING) and self.phase != _StepPhase.OUTSIDE

    def __str__(self) -> str:
        further = "further " if self.repeat else ""
        payload = "a few numbers" if self.is_small else "tensors"
        group = " within a subgroup" if self.is_in_subgroup else ""
        return f"{further}{self.operation} of {payload}{group} {self.phase}"


def changed_collectives(pair: RankPair, *, synchronising: bool) -> Iterator[Change]:
    """Yield a change for each collective that is new or gone, and is synchronising or is not."""
    patterns_of = partial(_patterns, count_repeats=pair.runs.same_layout)
    differences = list(changed_step_facts(pair, patterns_of))
    changed_patterns = {difference.fact for difference in differences}
    for difference in differences:
        pattern = difference.fact
        if pattern.is_synchronising != synchronising:
            continue
        if pattern._replace(repeat=pattern.repeat - 1) in changed_patterns:
            continue  # the first changed repeat stands for the later ones
        if pattern.repeat and not difference.is_in_every_step:
            continue  # how often a rare collective repeats is no invariant
        if difference.is_lost:
            yield _lost_collective(pair, difference)
        else:
            yield _new_collective(pair, difference)


def _lost_collective(pair: RankPair, lost: FactChange[CollectivePattern]) -> Change:
    how_often = " in every step" if lost.is_in_every_step else ""
    return Change(
        topic=str(lost.fact),
        step=lost.step,
        message=f"There is no {lost.fact}. The good run has one"
        f"{how_often}{pair.good_location(lost.event)}.",
        sites=pair.sites_around_missing(lost.event, lost.step),
        remedy="Bring it back: without it, each rank goes on with its own value.",
    )


def _new_collective(pair: RankPair, new: FactChange[CollectivePattern]) -> Change:
    is_for_logging = new.fact.is_small and new.fact.phase == _StepPhase.OUTSIDE
    return Change(
        topic=str(new.fact),
        step=new.step,
        message=f"Every step has this {new.fact}, and the good run has none.",
        sites=site(new.event) + pair.call_sites(new.step, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
        remedy="Make sure that the value is not combined twice, and that these ranks share it.",
        severity=Severity.INFO if is_for_logging else None,
    )


def _patterns(
    matched: MatchedRank, step: Step, count_repeats: bool
) -> dict[CollectivePattern, Event]:
    """Return the patterns of a step's collectives, each with its first call."""
    forwards = step.training_forwards
    backwards = step.of_kind(Kind.BACKWARD)
    calls: dict[CollectivePattern, Event] = {}
    for call in step.of_kind(Kind.COLLECTIVE):
        if call.subject == "barrier" or call.subject in POINT_TO_POINT:
            continue
        pattern = _pattern(matched.rank, call, _phase(call, step, forwards, backwards))
        if count_repeats and pattern.is_small:
            while pattern in calls and pattern.repeat < _MAX_REPEATS:
                pattern = pattern._replace(repeat=pattern.repeat + 1)
        calls.setdefault(pattern, call)
    return calls


def _pattern(rank: Rank, call: CollectiveEvent, phase: _StepPhase) -> CollectivePattern:
    operation = call.subject
    reduction = call.details.get("op", "sum")
    if reduction not in ("sum", "avg"):
        operation += f" ({reduction})"
    has_few_elements = call.details.get("elements", 0) <= MAX_METRIC_ELEMENTS
    group = rank.group_of(call)
    return CollectivePattern(
        operation,
        is_small=has_few_elements and phase != _StepPhase.BACKWARD,
        is_in_subgroup=bool(group) and len(group) != rank.world_size,
        phase=phase,
    )


def _phase(call: Event, step: Step, forwards: list[Event], backwards: list[Event]) -> _StepPhase:
    if call.inside(Kind.BACKWARD):
        return _StepPhase.BACKWARD
    if call.inside(Kind.FORWARD):
        return _StepPhase.FORWARD
    if backwards and call.seq > backwards[-1].seq and step.updates:
        return _StepPhase.BEFORE_UPDATE
    if forwards and backwards and forwards[0].seq < call.seq < backwards[-1].seq:
        return _StepPhase.BEFORE_BACKWARD
    return _StepPhase.OUTSIDE
