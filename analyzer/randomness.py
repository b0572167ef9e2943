"""Where in a step the global random number generators were drawn from."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.events import Event
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.steps import Step
from ranktrace._tracer.format.vocabulary import Kind, Role

State = dict[str, int]  # a hash for each generator


class Draw(NamedTuple):
    generators: frozenset[str]
    inside: Event | None  # the forward, backward or batch; None for the loop's own code
    seen_at: Event  # the first event at which it shows


def state_at(event: Event, role: Role) -> State:
    return {name: value for (_, name), value in event.hashes(role).items()}


def changed(before: State, after: State) -> frozenset[str]:
    return frozenset(name for name in before.keys() & after.keys() if before[name] != after[name])


def drawn_inside(event: Event) -> frozenset[str]:
    return changed(state_at(event, Role.RNG_BEFORE), state_at(event, Role.RNG_AFTER))


def draws(rank: Rank, step: Step) -> Iterator[Draw]:
    """Seeding is no draw, and neither is what a loader draws to begin a pass."""
    previous = rank.steps[step.number - 1].events if step.number else []
    ends = (state_at(event, Role.RNG_AFTER) for event in reversed(previous))
    state = next(filter(None, ends), {})
    is_new_pass = False
    for event in step.events:
        is_new_pass |= event.kind == Kind.LOADER_PASS
        if event.inside(Kind.FORWARD, Kind.BACKWARD, Kind.BATCH):
            continue
        before, after = state_at(event, Role.RNG_BEFORE), state_at(event, Role.RNG_AFTER)
        if not is_new_pass and (generators := changed(state, before)):
            yield Draw(generators, None, event)
        if not is_new_pass and (generators := changed(before, after)):
            yield Draw(generators, event, event)
        state = after or before or state
        is_new_pass &= event.kind != Kind.BATCH
