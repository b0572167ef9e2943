"""Where in a step the global random number generators were drawn from."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind, Role

RngState = dict[str, int]  # a hash for each generator


class RngDraw(NamedTuple):
    generators: frozenset[str]
    inside: Event | None  # the forward, backward or batch; None for the loop's own code
    seen_at: Event  # the first event at which it shows


def rng_state_at(event: Event, role: Role) -> RngState:
    return {name: value for (_, name), value in event.hashes(role).items()}


def changed_generators(before: RngState, after: RngState) -> frozenset[str]:
    return frozenset(name for name in before.keys() & after.keys() if before[name] != after[name])


def generators_drawn_in(event: Event) -> frozenset[str]:
    return changed_generators(
        rng_state_at(event, Role.RNG_BEFORE), rng_state_at(event, Role.RNG_AFTER)
    )


def rng_draws(rank: Rank, step: Step) -> Iterator[RngDraw]:
    """Seeding is no draw, and neither is what a loader draws to begin a pass."""
    previous = rank.steps[step.number - 1].events if step.number else []
    ends = (rng_state_at(event, Role.RNG_AFTER) for event in reversed(previous))
    state = next(filter(None, ends), {})
    is_new_pass = False
    for event in step.events:
        is_new_pass |= event.kind == Kind.LOADER_PASS
        if event.inside(Kind.FORWARD, Kind.BACKWARD, Kind.BATCH):
            continue
        before, after = rng_state_at(event, Role.RNG_BEFORE), rng_state_at(event, Role.RNG_AFTER)
        if not is_new_pass and (generators := changed_generators(state, before)):
            yield RngDraw(generators, None, event)
        if not is_new_pass and (generators := changed_generators(before, after)):
            yield RngDraw(generators, event, event)
        state = after or before or state
        is_new_pass &= event.kind != Kind.BATCH
