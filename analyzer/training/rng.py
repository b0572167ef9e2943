"""The states of the global random number generators, and where in a step they were drawn from.

The recorder hashes each generator's state before and after a batch, a forward and a backward pass.
A hash that has changed shows a draw. The determinism rules and `diff` use this.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind, Role

RngState = dict[str, int]  # the hash of each generator's state, by the generator's name

TORCH_GENERATORS = frozenset({"torch", "cuda"})


class RngDraw(NamedTuple):
    """Random numbers were drawn, either inside a call or just before it."""

    generators: frozenset[str]
    inside: Event | None  # the forward, backward or batch; None for the loop's own code
    seen_at: Event  # the first event at which the new state shows


def rng_state_at(event: Event, role: Role) -> RngState:
    """Return the generators' state before or after an event: `role` is RNG_BEFORE or RNG_AFTER."""
    return {name: value for (_, name), value in event.hashes(role).items()}


def changed_generators(before: RngState, after: RngState) -> frozenset[str]:
    """Return the names of the generators that are in both states and differ."""
    return frozenset(name for name in before.keys() & after.keys() if before[name] != after[name])


def generators_drawn_in(event: Event) -> frozenset[str]:
    """Return the names of the generators whose state changed during a call."""
    before = rng_state_at(event, Role.RNG_BEFORE)
    after = rng_state_at(event, Role.RNG_AFTER)
    return changed_generators(before, after)


def rng_draws(rank: Rank, step: Step) -> Iterator[RngDraw]:
    """Yield the draws of a step, in order.

    Seeding is no draw, and neither is what a loader draws to begin a pass.
    """
    state = _state_at_start(rank, step)
    is_starting_pass = False
    for event in step.events:
        if event.kind == Kind.LOADER_PASS:
            is_starting_pass = True
        if event.inside(Kind.FORWARD, Kind.BACKWARD, Kind.BATCH):
            continue
        before = rng_state_at(event, Role.RNG_BEFORE)
        after = rng_state_at(event, Role.RNG_AFTER)
        if not is_starting_pass:
            if drawn_before := changed_generators(state, before):
                yield RngDraw(drawn_before, None, event)
            if drawn_inside := changed_generators(before, after):
                yield RngDraw(drawn_inside, event, event)
        state = after or before or state
        if event.kind == Kind.BATCH:
            is_starting_pass = False


def _state_at_start(rank: Rank, step: Step) -> RngState:
    """Return the last state that the previous step recorded, or an empty one."""
    if step.number == 0:
        return {}
    for event in reversed(rank.steps[step.number - 1].events):
        if state := rng_state_at(event, Role.RNG_AFTER):
            return state
    return {}
