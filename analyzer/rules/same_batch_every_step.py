import math
from collections.abc import Iterator

from tracer.format.vocabulary import Role

from .. import needs
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..loading import loader_passes
from ..rule import rule
from ..run import Run

_LEAST_STEPS = 3


@rule(
    "same-batch-every-step",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    explained_by=["reseeded-every-step"],
)
def check(run: Run) -> Iterator[Fault]:
    """A loader that has several batches gives the same one in step after step.

    **Why it matters.** The model sees one batch, and the loss falls beautifully.

    ```python
    x, y = next(iter(loader))  # inside the loop
    ```

    **Fix.** Make the iterator once, outside the loop.

    **Not reported.** Full-batch training, a batch that the program reuses on purpose without
    loading it again, and several passes within one step.
    """
    for rank in run.ranks.values():
        streaks: dict[str, list[Event]] = {}
        trained = [
            (p, batch.event)
            for p in loader_passes(rank)
            for batch in p.batches
            if batch.is_trained_on
        ]
        for loader_pass, batch in trained:
            facts, samples = loader_pass.start.details, batch.outcome.get("samples", 1)
            has_more = (facts["sampler_length"] or facts["length"] or math.inf) >= 2 * samples
            if (
                not has_more
                or not batch.rollups(Role.BATCH)
                or (loader_pass.is_exhausted and len(loader_pass.batches) == 1)
            ):
                continue
            streak = streaks.setdefault(facts["dataset"] + str(batch.stack[:1]), [])
            if streak and streak[-1].rollups(Role.BATCH) != batch.rollups(Role.BATCH):
                streak.clear()
            streak.append(batch)
            steps = sorted({each.step for each in streak})
            if len(steps) >= _LEAST_STEPS:
                yield Fault(
                    step=steps[1],
                    ranks=[rank.number],
                    message="The loader has several batches, but gives the same one in every step.",
                    sites=site(batch) + site(loader_pass.start, "starts from the beginning"),
                    remedy="Make the iterator once, outside the loop."
                    if len(loader_pass.batches) == 1
                    else "Make the dataset return the sample that it is asked for.",
                )
                break
