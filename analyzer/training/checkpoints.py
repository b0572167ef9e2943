"""Loads of saved state."""

from bisect import bisect_right

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._tracer.format.vocabulary import Kind, Role


def state_loads(
    rank: Rank, of: str, after: float = -1, before: float = float("inf")
) -> list[Event]:
    """`of` is `module`, `optimizer`, `scheduler` or `scaler`; the bounds are sequence numbers."""
    return [
        e for e in between(rank.of_kind(Kind.LOAD_STATE), after, before) if e.details["of"] == of
    ]


def restarts_between(rank: Rank, after: int, before: int) -> bool:
    """Whether training was resumed, or begun anew, in a stretch."""
    return any(
        between(rank.of_kind(kind), after, before) for kind in (Kind.LOAD_STATE, Kind.OPTIMIZER)
    )


def has_stateful_optimizer(update: Update) -> bool:
    """Whether its optimizer keeps something from step to step."""
    return any(
        group.get("betas") or group.get("momentum") or "eps" in group
        for group in update.hyperparameters
    )


def next_effect(rank: Rank, event: Event) -> UpdateEffect | None:
    """That of the first update after an event."""
    found = update_effects(rank)
    index = bisect_right(found, event.seq, key=lambda effect: effect.update.call.seq)
    return found[index] if index < len(found) else None


def source_of(rank: Rank, load: Event) -> UpdateEffect | None:
    """The update of this run after which the weights that a module was given were saved."""
    saved = _saved_weights(rank)
    found = (saved[each] for each in load.hashes(Role.LOADED).values() if each in saved)
    earlier = [effect for effect in found if effect.update.call.seq < load.seq]
    return max(earlier, key=lambda effect: effect.update.call.seq, default=None)


@cached
def _saved_weights(rank: Rank) -> dict[int, UpdateEffect]:
    """By the hash of each weight that the update moved."""
    saves = rank.of_kind(Kind.TAKE_STATE) + rank.of_kind(Kind.SAVE_FILE)
    steps = {number for save in saves for number in (save.step - 1, save.step)}
    return {
        value: effect
        for effect in reversed(update_effects(rank))
        if effect.update.step in steps
        for key, value in effect.update.weights("hash").items()
        if key in effect.with_nonzero_gradient and key not in effect.unmoved
    }
