"""The collectives of a step, by what they are and where in it they come."""

from collections.abc import Iterator
from typing import NamedTuple

from tracer.format.vocabulary import Kind

from ..collectives import POINT_TO_POINT, SCALAR
from ..events import Event
from ..finding import Severity, site
from ..steps import Step
from .change import Change
from .habits import Break, broken_habits
from .pair import Pair
from .side import Side

OF_GRADIENTS = ("during backward", "between backward and the update")
_OUTSIDE = "outside the forward and backward passes"


class Exchange(NamedTuple):
    operation: str
    payload: str
    among: str
    phase: str

    def __str__(self) -> str:
        return f"{self.operation} of {self.payload}{self.among} {self.phase}"


def changed_traffic(pair: Pair, *, of_gradients: bool) -> Iterator[Change]:
    for each in broken_habits(pair, _exchanges):
        if (each.fact.phase in OF_GRADIENTS) == of_gradients:
            yield _change(pair, each)


def _change(pair: Pair, broken: Break[Exchange]) -> Change:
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


def _exchanges(side: Side, step: Step) -> dict[Exchange, Event]:
    """Sizes and numbers are left out, since they follow the data, the buckets and the ranks."""
    found: dict[Exchange, Event] = {}
    forwards, backwards = step.training_forwards, step.of_kind(Kind.BACKWARD)
    for call in step.of_kind(Kind.COLLECTIVE):
        if call.subject == "barrier" or call.subject in POINT_TO_POINT:
            continue
        if call.inside(Kind.BACKWARD):
            phase = OF_GRADIENTS[0]
        elif call.inside(Kind.FORWARD):
            phase = "in the forward pass"
        elif backwards and call.seq > backwards[-1].seq and step.updates:
            phase = OF_GRADIENTS[1]
        elif forwards and backwards and forwards[0].seq < call.seq < backwards[-1].seq:
            phase = "between forward and backward"
        else:
            phase = _OUTSIDE
        operation = call.details.get("op", "sum")
        is_small = call.details.get("elements", 0) <= SCALAR and phase != OF_GRADIENTS[0]
        is_of_all = len(side.rank.group_of(call)) in (0, side.rank.world_size)
        exchange = Exchange(
            call.subject + (f" ({operation})" if operation not in ("sum", "avg") else ""),
            "a few numbers" if is_small else "tensors",
            "" if is_of_all else " within a subgroup",
            phase,
        )
        found.setdefault(exchange, call)
    return found
