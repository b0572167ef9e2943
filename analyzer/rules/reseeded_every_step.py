"""Finds steps whose training draws from a generator that a seed has put back to the same state."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_and_caller
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.checkpoints import restarts_between
from ranktrace._analyzer.training.forward_passes import ForwardPass, forward_passes_in
from ranktrace._analyzer.training.rng import changed_generators, rng_draws, rng_state_at
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.event_details import CallOutcome, SeedDetails
from ranktrace._tracer.format.vocabulary import Kind, Role

# A single reseed after the first step may begin a new stage of training.
_MIN_RESEEDS = 2


class _GeneratorState(NamedTuple):
    generator: str
    hash: int


@rule(
    "reseeded-every-step",
    Category.DETERMINISM,
    Severity.WARNING,
    needs=[needs.backward, needs.forward],
    silence_needs=[needs.generator_states],
    also_reads=[Probe.CHECKPOINTS],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Repeated seeding makes training draw the same random numbers again and again.

    **Why it matters.** Every step, or every epoch, gets the same noise and the same dropout
    masks. The seed is usually meant for a preview or an evaluation.

    ```python
    def preview(model):
        torch.manual_seed(7)
    ```

    **Fix.** Give that code a `torch.Generator` of its own, or use `torch.random.fork_rng()`.

    **Not reported.** A state that training never draws from, private generators, `fork_rng`, and a
    single reseed or a resume.
    """
    for state, all_steps in _seeded_steps_by_state(rank).items():
        reseeded = [step for step in all_steps if step.number > 0]
        if len(reseeded) < _MIN_RESEEDS or _restarts_between(rank, reseeded[0], reseeded[1]):
            continue
        steps = reseeded if _restarts_between(rank, all_steps[0], all_steps[1]) else all_steps
        first, again = steps[:2]
        yield Fault(
            step=again.number,
            ranks=[rank.number],
            message=f"This seed puts {state.generator}'s generator back to where it was in step "
            f"{first.number}, so training draws the same numbers again.",
            sites=site_and_caller(_last_fixed_seed(again, state.generator))
            + site(again.training_forwards[0]),
            consequence=f"As a result {counted(len(steps), 'step')} began from the same state.",
            remedy="Give the code that needs a fixed seed a generator of its own.",
        )
        return


def _seeded_steps_by_state(rank: Rank) -> dict[_GeneratorState, list[Step]]:
    """Group the finished steps with a fixed seed by the states that their training drew from."""
    numbers = {seed.step for seed in _fixed(rank.of_kind(Kind.SEED))}
    steps_by_state: dict[_GeneratorState, list[Step]] = {}
    for number in sorted(numbers - {rank.step_count}):
        step = rank.steps[number]
        for state in _states_used_by_training(rank, step):
            steps_by_state.setdefault(state, []).append(step)
    return steps_by_state


def _fixed(seeds: Iterable[Event[SeedDetails, CallOutcome]]) -> list[Event]:
    """Return the seeding calls that were given a number, and do not take the system's entropy."""
    return [seed for seed in seeds if seed.details["seed"] is not None]


def _last_fixed_seed(step: Step, generator: str) -> Event:
    """Return a seeded step's last fixed seed of a generator, or else of any generator."""
    seeds = _fixed(step.of_kind(Kind.SEED))
    own = [seed for seed in seeds if seed.subject == generator]
    return (own or seeds)[-1]


def _restarts_between(rank: Rank, earlier: Step, later: Step) -> bool:
    return restarts_between(rank, earlier.events[-1].seq, later.events[-1].seq)


def _states_used_by_training(rank: Rank, step: Step) -> list[_GeneratorState]:
    """Return the generators that training draws from after a step's last seed.

    Each comes with its state at the start of the next backward pass.
    """
    seed = step.of_kind(Kind.SEED)[-1]
    backwards = between(step.of_kind(Kind.BACKWARD), seed.seq)
    if not backwards or not step.training_forwards:
        return []
    backward = backwards[0]

    # What an evaluation draws after the seed is what the seed was for.
    start = seed.seq
    for forward in forward_passes_in(step):
        if not forward.grad_enabled and forward.event.seq < backward.seq:
            start = max(start, forward.event.last_seq)
    drawn = set(_drawn_by_enclosing_dropout(seed))
    for draw in rng_draws(rank, step):
        if start < draw.seen_at.seq <= backward.seq:
            drawn |= draw.generators

    state = rng_state_at(backward, Role.RNG_BEFORE)
    return [_GeneratorState(name, state[name]) for name in sorted(drawn) if name in state]


def _drawn_by_enclosing_dropout(seed: Event) -> frozenset[str]:
    """Return the generators that a model with dropout draws from after seeding inside its forward.

    A model may seed for the sake of a fixed projection, but its dropout is not meant to be fixed.
    """
    call = seed.inside(Kind.FORWARD)
    if call is None:
        return frozenset()
    forward = ForwardPass(call)
    if not forward.grad_enabled or not forward.dropout_layers_in_train_mode:
        return frozenset()
    after_seed = rng_state_at(seed, Role.RNG_AFTER)
    return changed_generators(after_seed, rng_state_at(call, Role.RNG_AFTER))
