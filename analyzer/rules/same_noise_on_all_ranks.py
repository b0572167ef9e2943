from collections.abc import Iterator
from itertools import pairwise

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..partners import data_parallel_groups
from ..randomness import draws, state_at
from ..rule import rule
from ..run import Run
from ..steps import Step

_STEPS_LOOKED_AT = 8


@rule(
    "same-noise-on-all-ranks",
    Category.DETERMINISM,
    Severity.WARNING,
    needs=[needs.data_parallelism, needs.forward],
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
    are draws in a program without a loader, which may be slicing one global batch.
    """
    for ranks in data_parallel_groups(run):
        count = min(_STEPS_LOOKED_AT, *(rank.step_count for rank in ranks))
        rank = ranks[0]
        states = [[_state(each.steps[number]) for number in range(1, count)] for each in ranks]
        if count < 3 or not all(states[0]):
            continue
        shared = {
            name
            for name in states[0][0]
            if any(
                [s.get(name) for s in other] == [s.get(name) for s in states[0]]
                for other in states[1:]
            )
        }
        found = [
            [
                d
                for d in draws(step, before)
                if d.generators & shared and _feeds_training(step, d.seen_at)
            ]
            for before, step in pairwise(rank.steps[:count])
        ]
        outside = [
            [d for d in each if d.inside is None or d.inside.kind == Kind.BATCH] for each in found
        ]
        is_outside = 2 * sum(map(bool, outside)) > len(outside)
        if 2 * sum(map(bool, found)) <= len(found):
            continue
        draw = next(each for each in (outside if is_outside else found) if each)[0]
        generator = min(draw.generators & shared)
        seeds = [
            e
            for e in rank.of_kind(Kind.SEED)
            if e.seq < draw.seen_at.seq
            and e.subject in (generator, "torch")
            and e.details["seed"] is not None
        ]
        yield Fault(
            step=0,
            ranks=[each.number for each in ranks],
            message=f"These ranks have different data but the same state of {generator}'s "
            f"generator, so they draw the same {'noise' if is_outside else 'dropout masks'}.",
            sites=site(next(reversed(seeds), None), "the same on every rank") + site(draw.seen_at),
            remedy="Once the model is built, seed each rank differently, as with seed + rank.",
            severity=None if is_outside and rank.of_kind(Kind.BATCH) else Severity.INFO,
        )


def _state(step: Step) -> dict[str, int]:
    return next((state_at(forward, Role.RNG_BEFORE) for forward in step.training_forwards), {})


def _feeds_training(step: Step, event: Event) -> bool:
    is_training = event.kind == Kind.BATCH or (event.kind == Kind.FORWARD and event.details["grad"])
    return is_training and any(backward.seq > event.seq for backward in step.of_kind(Kind.BACKWARD))
