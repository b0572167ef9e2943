"""Lists a model's backward passes under DistributedDataParallel, each with what led up to it.

The rules about `no_sync` and about bypassing the wrapper judge these records.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ranktrace._analyzer.trace.events import (
    BackwardEvent,
    CollectiveEvent,
    DdpForwardEvent,
    DdpWrapEvent,
    Event,
    ForwardEvent,
    is_kind,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

_KINDS = frozenset({Kind.DDP_WRAP, Kind.NO_SYNC, Kind.DDP_FORWARD, Kind.FORWARD, Kind.BACKWARD})


@dataclass(frozen=True)
class DdpBackward:
    """A backward pass that gave gradients to a model which is wrapped in DDP."""

    wrap: DdpWrapEvent  # the construction of the wrapper
    backward: BackwardEvent
    forwards: list[ForwardEvent]  # of the model or a part of it, with gradients on
    wrapper_calls: list[
        DdpForwardEvent
    ]  # the wrapper's forward passes, which decide whether to synchronise
    no_sync: Event | None  # the region around the backward
    all_reduces: list[CollectiveEvent]  # among the wrapper's ranks, inside the backward

    @property
    def model(self) -> str:
        """The rank's label for the wrapped model."""
        return self.wrap.details["model"]


def ddp_backwards(rank: Rank, model: str) -> Iterator[DdpBackward]:
    """Yield the backward passes of a model since it was wrapped, reading steps as it goes."""
    if model not in wrapped_models(rank):
        return
    wraps: dict[str, DdpWrapEvent] = {}  # by the wrapper's label
    no_syncs: list[Event] = []
    forwards: list[ForwardEvent] = []
    wrapper_calls: list[DdpForwardEvent] = []
    had_backward = False
    for event in rank.events:
        if event.kind not in _KINDS:  # a quick way out for most events
            continue
        is_wrapper_call = event.kind == Kind.DDP_FORWARD and event.subject in wraps
        is_forward = _is_training_forward(event, model)
        if is_kind(event, Kind.DDP_WRAP) and event.details["model"] == model:
            wraps[event.subject] = event
        elif event.kind == Kind.NO_SYNC and event.subject in wraps:
            no_syncs.append(event)
        elif (is_wrapper_call or is_forward) and not event.inside(Kind.BACKWARD):
            # Until a new forward pass, a further backward goes through the same ones.
            if had_backward:
                forwards = []
                wrapper_calls = []
                had_backward = False
            if is_wrapper_call:
                wrapper_calls.append(event)
            else:
                forwards.append(event)
        elif (
            event.kind == Kind.BACKWARD and wraps and event.readings_of(Role.LOCAL_GRADIENT, model)
        ):
            wrap = wraps[wrapper_calls[-1].subject] if wrapper_calls else list(wraps.values())[-1]
            no_syncs = [region for region in no_syncs if region.spans(event)]
            yield DdpBackward(
                wrap=wrap,
                backward=event,
                forwards=forwards,
                wrapper_calls=wrapper_calls,
                no_sync=_region_of(wrap, no_syncs),
                all_reduces=_all_reduces(rank, wrap, event),
            )
            had_backward = True


def wrapped_models(rank: Rank) -> list[str]:
    """Return the labels of the models that a rank wrapped in DDP, in order."""
    return list(dict.fromkeys(wrap.details["model"] for wrap in rank.of_kind(Kind.DDP_WRAP)))


def wraps_of(rank: Rank, model: str) -> list[DdpWrapEvent]:
    """Return the constructions of DDP wrappers around a model."""
    return [wrap for wrap in rank.of_kind(Kind.DDP_WRAP) if wrap.details["model"] == model]


def _is_training_forward(event: Event, model: str) -> bool:
    return is_kind(event, Kind.FORWARD) and event.subject == model and event.details["grad"]


def _region_of(wrap: DdpWrapEvent, no_syncs: list[Event]) -> Event | None:
    for region in no_syncs:
        if region.subject == wrap.subject:
            return region
    return None


def _all_reduces(rank: Rank, wrap: DdpWrapEvent, backward: BackwardEvent) -> list[CollectiveEvent]:
    calls = [call for call in backward.descendants(Kind.COLLECTIVE) if call.subject == "all_reduce"]
    return [call for call in calls if list(rank.group_of(call)) == wrap.details["ranks"]]
