from collections import defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site, site_and_caller
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.checkpoints import restarts_between
from ranktrace._analyzer.training.rng import changed_generators, rng_draws, rng_state_at
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Role

_LEAST_RESEEDS = 2


@rule(
    "reseeded-every-step",
    Category.DETERMINISM,
    Severity.WARNING,
    needs=[needs.backward, needs.forward],
    silence_needs=[needs.generator_states],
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
    seeded = {each.step for each in rank.of_kind(Kind.SEED) if each.details["seed"] is not None}
    seen: dict[tuple[str, int], list[Step]] = defaultdict(list)
    for number in sorted(seeded - {rank.step_count}):
        for key in _consumed(rank, rank.steps[number]):
            seen[key].append(rank.steps[number])
    for (generator, _), all_steps in seen.items():
        reseeded = [step for step in all_steps if step.number]
        if len(reseeded) < _LEAST_RESEEDS or _restarts(rank, *reseeded[:2]):
            continue
        steps = reseeded if _restarts(rank, *all_steps[:2]) else all_steps
        if seed := _last_seed(steps[1], generator):
            yield Fault(
                step=steps[1].number,
                ranks=[rank.number],
                message=f"This seed puts {generator}'s generator back to where it was in step "
                f"{steps[0].number}, so training draws the same numbers again.",
                sites=site_and_caller(seed) + site(steps[1].training_forwards[0]),
                consequence=f"As a result {counted(len(steps), 'step')} began from the same state.",
                remedy="Give the code that needs a fixed seed a generator of its own.",
            )
            break


def _restarts(rank: Rank, earlier: Step, later: Step) -> bool:
    return restarts_between(rank, earlier.events[-1].seq, later.events[-1].seq)


def _last_seed(step: Step, generator: str) -> Event | None:
    seeds = [each for each in step.of_kind(Kind.SEED) if each.details["seed"] is not None]
    return next(reversed([each for each in seeds if each.subject == generator] or seeds), None)


def _consumed(rank: Rank, step: Step) -> Iterator[tuple[str, int]]:
    """The generators that training draws from after the step's last seed, and their states."""
    seed = step.of_kind(Kind.SEED)[-1]
    backward = next((each for each in step.of_kind(Kind.BACKWARD) if each.seq > seed.seq), None)
    if backward is None or not step.training_forwards:
        return
    # What an evaluation draws after the seed is what the seed was for.
    evaluations = [each for each in step.of_kind(Kind.FORWARD) if not each.details["grad"]]
    start = max([seed.seq, *(each.last_seq for each in evaluations if each.seq < backward.seq)])
    drawn = {
        name
        for draw in rng_draws(rank, step)
        if start < draw.seen_at.seq <= backward.seq
        for name in draw.generators
    }
    # A model may seed for the sake of a fixed projection, but its dropout is not meant to be fixed.
    forward = seed.inside(Kind.FORWARD)
    if forward and forward.details["grad"] and forward.details["dropout"][0]:
        drawn |= changed_generators(
            rng_state_at(seed, Role.RNG_AFTER), rng_state_at(forward, Role.RNG_AFTER)
        )
    state = rng_state_at(backward, Role.RNG_BEFORE)
    yield from ((name, state[name]) for name in sorted(drawn) if name in state)
