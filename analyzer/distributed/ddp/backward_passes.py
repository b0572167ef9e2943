"""A model's backward passes under DistributedDataParallel, each with the forwards that fed it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

_KINDS = frozenset({Kind.DDP_WRAP, Kind.NO_SYNC, Kind.DDP_FORWARD, Kind.FORWARD, Kind.BACKWARD})


@dataclass(frozen=True)
class DdpBackward:
    wrap: Event  # the construction of the wrapper
    backward: Event
    forwards: list[Event]  # of the model or a part of it, with gradients on
    wrapper_calls: list[Event]  # where DDP decided whether to synchronise
    no_sync: Event | None  # the region around the backward
    all_reduces: list[Event]  # among the wrapper's ranks, inside the backward


def ddp_backwards(rank: Rank, model: str) -> Iterator[DdpBackward]:
    """The backwards that gave gradients to a wrapped model."""
    wraps: dict[str, Event] = {}
    regions: list[Event] = []
    forwards: list[Event] = []
    calls: list[Event] = []
    used = False
    for event in rank.events if model in wrapped_models(rank) else ():
        if event.kind not in _KINDS:
            continue
        is_call = event.kind == Kind.DDP_FORWARD and event.subject in wraps
        is_forward = event.kind == Kind.FORWARD and event.subject == model and event.details["grad"]
        if event.kind == Kind.DDP_WRAP and event.details["model"] == model:
            wraps[event.subject] = event
        elif event.kind == Kind.NO_SYNC and event.subject in wraps:
            regions.append(event)
        elif (is_call or is_forward) and not event.inside(Kind.BACKWARD):
            if used:  # until then, a further backward goes through the same forwards
                forwards, calls, used = [], [], False
            (calls if is_call else forwards).append(event)
        elif (
            event.kind == Kind.BACKWARD and wraps and event.readings_of(Role.LOCAL_GRADIENT, model)
        ):
            wrap = wraps[calls[-1].subject] if calls else list(wraps.values())[-1]
            regions = [region for region in regions if region.spans(event)]
            region = next((each for each in regions if each.subject == wrap.subject), None)
            yield DdpBackward(wrap, event, forwards, calls, region, _all_reduces(rank, wrap, event))
            used = True


def wrapped_models(rank: Rank) -> list[str]:
    return list(dict.fromkeys(wrap.details["model"] for wrap in rank.of_kind(Kind.DDP_WRAP)))


def wraps_of(rank: Rank, model: str) -> list[Event]:
    return [wrap for wrap in rank.of_kind(Kind.DDP_WRAP) if wrap.details["model"] == model]


def _all_reduces(rank: Rank, wrap: Event, backward: Event) -> list[Event]:
    return [
        call
        for call in backward.descendants(Kind.COLLECTIVE)
        if call.subject == "all_reduce" and list(rank.group_of(call)) == wrap.details["ranks"]
    ]
