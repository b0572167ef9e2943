from collections.abc import Iterator
from itertools import pairwise

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..loading import LoaderPass, loader_passes, origin_of_loader
from ..restores import restarts_between
from ..rule import rule
from ..run import Run

_LEAST_SAMPLES = 8  # a shorter order may recur by chance


@rule(
    "shuffle-repeats",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    explained_by=["reseeded-every-step", "same-batch-every-step"],
)
def check(run: Run) -> Iterator[Fault]:
    """A shuffling sampler begins a second epoch in the same order as the first.

    **Why it matters.** Every epoch has the same batches, and each rank sees the same part of the
    data for the whole run.

    ```python
    for epoch in range(epochs):  # and no sampler.set_epoch(epoch)
        for batch in loader:
    ```

    **Fix.** Call `sampler.set_epoch(epoch)`, or do not seed the shuffle anew in each epoch.

    **Not reported.** `shuffle=False`, validation, and a resume or a new training.
    """
    for rank in run.ranks.values():
        shuffled = [
            p
            for p in loader_passes(rank)
            if p.is_training and p.start.details.get("shuffle") and len(p.batches) > 1
        ]
        for earlier, later in pairwise(shuffled):
            order = _order(earlier)[: len(_order(later))]
            is_same = len(order) >= _LEAST_SAMPLES and order == _order(later)[: len(order)]
            is_same &= earlier.batches[0].event.step < later.batches[0].event.step
            if is_same and not restarts_between(
                rank, earlier.batches[-1].event.seq, later.batches[1].event.seq
            ):
                has_epochs = "epoch" in later.start.details
                yield Fault(
                    step=later.start.step,
                    ranks=[rank.number],
                    message="The sampler shuffles, but this epoch has the same order as the one "
                    "before.",
                    sites=site(later.start)
                    + site(origin_of_loader(rank, later.start.subject), "the sampler"),
                    remedy="Call sampler.set_epoch(epoch) before each epoch."
                    if has_epochs
                    else "Do not seed the shuffle anew in each epoch.",
                )
                break


def _order(loader_pass: LoaderPass) -> list[int]:
    return [
        index for batch in loader_pass.batches for index in batch.event.outcome.get("indices", ())
    ]
