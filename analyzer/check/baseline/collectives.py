"""The collectives of a step, by what they are and where in it they come."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change
from ranktrace._analyzer.check.baseline.invariants import Break, broken_habits
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Severity, site
from ranktrace._analyzer.distributed.collectives import (
    MAX_METRIC_ELEMENTS,
    POINT_TO_POINT,
    REDUCING,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind

_OF_GRADIENTS = ("during backward", "between backward and the update")
_MOST_REPEATS = 8
_OUTSIDE = "outside the forward and backward passes"


class CollectivePattern(NamedTuple):
    operation: str
    payload: str
    among: str
    phase: str
    repeat: int = 0  # how many like it come before it

    @property
    def is_synchronising(self) -> bool:
        is_reduction = self.operation.startswith(REDUCING) and self.phase != _OUTSIDE
        return is_reduction or self.phase in _OF_GRADIENTS

    def __str__(self) -> str:
        further = "further " * bool(self.repeat)
        return f"{further}{self.operation} of {self.payload}{self.among} {self.phase}"


def changed_traffic(pair: RankPair, *, synchronising: bool) -> Iterator[Change]:
    is_counted = pair.runs.same_layout
    broken = list(broken_habits(pair, functools.partial(_exchanges, is_counted=is_counted)))
    facts = {each.fact for each in broken}
    for each in broken:
        is_first = each.fact._replace(repeat=each.fact.repeat - 1) not in facts
        is_sure = each.is_regular or not each.fact.repeat
        if is_first and is_sure and each.fact.is_synchronising == synchronising:
            yield _change(pair, each)


def _change(pair: RankPair, broken: Break[CollectivePattern]) -> Change:
    exchange, is_lost, step, event, is_regular = broken
    if is_lost:
        return Change(
            topic=str(exchange),
            step=step,
            message=f"There is no {exchange}. The good run has one"
            f"{' in every step' if is_regular else ''}{pair.place(event)}.",
            sites=pair.where_it_is_missing(event, step),
            remedy="Bring it back: without it, each rank goes on with its own value.",
        )
    is_for_the_log = exchange.phase == _OUTSIDE and exchange.payload != "tensors"
    return Change(
        topic=str(exchange),
        step=step,
        message=f"Every step has this {exchange}, and the good run has none.",
        sites=site(event) + pair.landmarks(step, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
        remedy="Make sure that the value is not combined twice, and that these ranks share it.",
        severity=Severity.INFO if is_for_the_log else None,
    )


def _exchanges(side: MatchedRank, step: Step, is_counted: bool) -> dict[CollectivePattern, Event]:
    """Sizes, and the number of large ones, are left out, as they follow the data and the ranks."""
    found: dict[CollectivePattern, Event] = {}
    forwards, backwards = step.training_forwards, step.of_kind(Kind.BACKWARD)
    for call in step.of_kind(Kind.COLLECTIVE):
        if call.subject == "barrier" or call.subject in POINT_TO_POINT:
            continue
        if call.inside(Kind.BACKWARD):
            phase = _OF_GRADIENTS[0]
        elif call.inside(Kind.FORWARD):
            phase = "in the forward pass"
        elif backwards and call.seq > backwards[-1].seq and step.updates:
            phase = _OF_GRADIENTS[1]
        elif forwards and backwards and forwards[0].seq < call.seq < backwards[-1].seq:
            phase = "between forward and backward"
        else:
            phase = _OUTSIDE
        operation = call.details.get("op", "sum")
        is_small = (
            call.details.get("elements", 0) <= MAX_METRIC_ELEMENTS and phase != _OF_GRADIENTS[0]
        )
        is_of_all = len(side.rank.group_of(call)) in (0, side.rank.world_size)
        exchange = CollectivePattern(
            call.subject + (f" ({operation})" if operation not in ("sum", "avg") else ""),
            "a few numbers" if is_small else "tensors",
            "" if is_of_all else " within a subgroup",
            phase,
        )
        while is_small and is_counted and exchange in found and exchange.repeat < _MOST_REPEATS:
            exchange = exchange._replace(repeat=exchange.repeat + 1)
        found.setdefault(exchange, call)
    return found
