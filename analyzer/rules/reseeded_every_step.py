from collections import defaultdict
from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..finding import Category, Fault, Severity, Site, site
from ..randomness import draws, state_at
from ..restores import restarts_between
from ..rule import rule
from ..run import Run
from ..steps import Step
from ..words import counted

_LEAST_REPEATS = 2


@rule(
    "reseeded-every-step",
    Category.DETERMINISM,
    Severity.WARNING,
    needs=[needs.backward, needs.forward],
)
def check(run: Run) -> Iterator[Fault]:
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
    for rank in run.ranks.values():
        seeds = [
            each
            for each in rank.of_kind(Kind.SEED)
            if each.details["seed"] is not None and each.step
        ]
        seen: dict[tuple[str, int], list[Step]] = defaultdict(list)
        for number in sorted({seed.step for seed in seeds if seed.step < rank.step_count}):
            step = rank.steps[number]
            for key in _consumed(step, rank.steps[number - 1]):
                seen[key].append(step)
        repeated = [(key, steps) for key, steps in seen.items() if len(steps) >= _LEAST_REPEATS]
        for (generator, _), steps in repeated:
            if not restarts_between(rank, steps[0].events[0].seq, steps[1].events[-1].seq):
                seed = next(each for each in reversed(steps[1].of_kind(Kind.SEED)) if each in seeds)
                yield Fault(
                    step=steps[1].number,
                    ranks=[rank.number],
                    message=f"This seed puts {generator}'s generator back to where it was in step "
                    f"{steps[0].number}, so training draws the same numbers again.",
                    sites=[Site(frame) for frame in seed.stack[:2]]
                    + site(steps[1].training_forwards[0]),
                    consequence=f"As a result {counted(len(steps), 'step')} began from the same "
                    "state.",
                    remedy="Give the code that needs a fixed seed a generator of its own.",
                )
                break


def _consumed(step: Step, previous: Step) -> Iterator[tuple[str, int]]:
    """The generators that training draws from after the step's last seed, and their states."""
    seed, forwards = step.of_kind(Kind.SEED)[-1], step.training_forwards
    backward = next((each for each in step.of_kind(Kind.BACKWARD) if each.seq > seed.seq), None)
    if backward is None or not forwards or seed.inside(Kind.FORWARD):
        return
    # What an evaluation draws after the seed is what the seed was for.
    evaluations = [each for each in step.of_kind(Kind.FORWARD) if not each.details["grad"]]
    start = max([seed.seq, *(each.last_seq for each in evaluations if each.seq < backward.seq)])
    drawn = {
        name
        for draw in draws(step, previous)
        if start < draw.seen_at.seq <= backward.seq
        for name in draw.generators
    }
    state = state_at(backward, Role.RNG_BEFORE)
    yield from ((name, state[name]) for name in drawn if name in state)
