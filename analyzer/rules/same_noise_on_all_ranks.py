from collections.abc import Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.rng import RngDraw, rng_draws, rng_state_at
from ranktrace._tracer.format.vocabulary import Kind, Role

_STEPS_LOOKED_AT = 8


@rule(
    "same-noise-on-all-ranks",
    Category.DETERMINISM,
    Severity.WARNING,
    needs=[needs.data_parallelism, needs.forward],
    silence_needs=[needs.steps(3), needs.generator_states],
    explained_by=["same-data-on-all-ranks", "reseeded-every-step"],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks that average gradients over different data draw the same random numbers.

    **Why it matters.** Noise, masks and augmentations repeat across the global batch, so more
    ranks do not make it more varied.

    ```python
    torch.manual_seed(42)  # on every rank
    noise = torch.randn_like(images)
    ```

    **Fix.** Once the model is built, seed each rank differently: `torch.manual_seed(seed + rank)`.

    **Not reported.** One seed with no draws, a loader's shuffle, and tensor-parallel peers. Draws
    only inside the model, as by dropout, are `info`, since the transformers Trainer seeds so. So
    are the loop's draws from Python's `random`, by which ranks agree on a task or a size. Without
    a loader the program may be slicing one global batch, so that is `info` too, unless the model
    is given an input that is the same on all ranks.
    """
    for ranks in data_parallel_groups(run):
        rank, count = ranks[0], min(_STEPS_LOOKED_AT, *(each.step_count for each in ranks))
        if count < 3:
            continue
        shared = _shared_generators(ranks, count)
        by_step = [
            [
                draw._replace(generators=draw.generators & shared)
                for draw in rng_draws(rank, step)
                if draw.generators & shared and _feeds_training(step, draw.seen_at)
            ]
            for step in rank.steps[1:count]
        ]
        noise = _habitual([list(filter(_is_noise, each)) for each in by_step])
        if not (draw := noise or _habitual(by_step)):
            continue
        generator = min(draw.generators)
        is_sure = noise and (rank.of_kind(Kind.BATCH) or _share_a_changing_input(ranks, count))
        what = "dropout masks" if draw.inside and draw.inside.kind == Kind.FORWARD else "numbers"
        yield Fault(
            step=0,
            ranks=[each.number for each in ranks],
            message=f"These ranks average their gradients but have the same state of "
            f"{generator}'s generator, so they draw the same {'noise' if noise else what}.",
            sites=site(_seeding(rank, generator, draw), "the same on every rank")
            + site(draw.seen_at),
            remedy="Once the model is built, seed each rank differently, as with seed + rank.",
            severity=None if is_sure else Severity.INFO,
        )


def _shared_generators(ranks: list[Rank], count: int) -> set[str]:
    """Those that the first rank has in the same state as another, step after step."""
    ours, *others = ([_state(step) for step in rank.steps[1:count]] for rank in ranks)
    return {
        name
        for name in ours[0]
        for theirs in others
        if all(name in a and a[name] == b.get(name) for a, b in zip(ours, theirs, strict=True))
    }


def _state(step: Step) -> dict[str, int]:
    return next((rng_state_at(forward, Role.RNG_BEFORE) for forward in step.training_forwards), {})


def _feeds_training(step: Step, event: Event) -> bool:
    is_training = event.kind == Kind.BATCH or (event.kind == Kind.FORWARD and event.details["grad"])
    return is_training and any(backward.seq > event.seq for backward in step.of_kind(Kind.BACKWARD))


def _is_noise(draw: RngDraw) -> bool:
    return draw.inside.kind == Kind.BATCH if draw.inside else draw.generators != {"python"}


def _habitual(by_step: list[list[RngDraw]]) -> RngDraw | None:
    """The first, if most steps have one."""
    firsts = [each[0] for each in by_step if each]
    return firsts[0] if 2 * len(firsts) > len(by_step) else None


def _share_a_changing_input(ranks: list[Rank], count: int) -> bool:
    """Such as a diffusion model's time steps, or a generator's latents."""

    def inputs(step: Step) -> set[int]:
        forwards = step.training_forwards
        return {value for each in forwards for value in each.column(Role.INPUT, "hash").values()}

    common = [set.intersection(*(inputs(rank.steps[n]) for rank in ranks)) for n in range(count)]
    return all(now - before for before, now in pairwise(common))


def _seeding(rank: Rank, generator: str, draw: RngDraw) -> Event | None:
    subjects = (generator,) if generator in ("python", "numpy") else (generator, "torch")
    seeds = (e for e in reversed(rank.of_kind(Kind.SEED)) if e.seq < draw.seen_at.seq)
    return next((e for e in seeds if e.subject in subjects and e.details["seed"] is not None), None)
