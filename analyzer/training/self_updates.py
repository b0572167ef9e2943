"""Finds a program that loads its trained weights into themselves.

That has no use. It happens if what the program takes for a copy is the model itself.
"""

from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event, LoadStateEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.initial_weights import updated_hashes
from ranktrace._tracer.format.vocabulary import Kind, Role

# A collective up to this size carries a loss and some counts for the log, and no weights.
_MAX_METRIC_ELEMENTS = 8


class SelfUpdate(NamedTuple):
    """A write that gives a model's trained weights nothing but their own values."""

    model: str
    write: Event


def update_from_itself(rank: Rank) -> SelfUpdate | None:
    """Return a rank's first such load. A resume may do so once, so it takes a second one later."""
    first_loads: dict[object, LoadStateEvent] = {}  # by stack
    for load in state_loads(rank, "module"):
        if not 0 < load.step < rank.step_count or not load.details.get("aliased"):
            continue
        model = _model_that_keeps_its_weights(rank, load)
        if model and not _follows_collective(rank, load):
            first = first_loads.setdefault(load.stack, load)
            if first.step < load.step:
                return SelfUpdate(model, first)
    return None


def _model_that_keeps_its_weights(rank: Rank, load: LoadStateEvent) -> str | None:
    """Return the trained model whose own state, just taken, a load has put into its own memory."""
    take = load.link
    loaded = set(load.hashes(Role.LOADED).values())
    if take is None or take.step != load.step or load.details["aliased"] < len(loaded):
        return None
    step = rank.steps[load.step]
    if step.between(take, load, Kind.LOAD_FILE, Kind.SAVE_FILE, Kind.SAVE_TENSORS):
        return None  # a checkpoint is written or read through the live state
    model = take.subject or load.subject  # of a model and its shallow copy, only one has a label
    updated = set(updated_hashes(rank, model, load.step - 1).values())
    return model if updated and (updated <= loaded or loaded <= updated) else None


def _follows_collective(rank: Rank, write: Event) -> bool:
    """Return whether the values may have come from other ranks, which a sender does not notice."""
    calls = between(rank.steps[write.step].of_kind(Kind.COLLECTIVE), before=write.seq)
    return any(call.details.get("elements", 0) > _MAX_METRIC_ELEMENTS for call in calls)
