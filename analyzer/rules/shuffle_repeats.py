from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import restarts_between
from ranktrace._analyzer.training.data_loading import (
    LoaderPass,
    content_hashes,
    loader_passes,
    sampler_declaration,
)

_LEAST_SAMPLES = 8  # a shorter order may recur by chance
_MOST_LOADERS = 4  # that take turns
_RANDOM_SAMPLERS = ("SubsetRandomSampler", "WeightedRandomSampler")


@rule(
    "shuffle-repeats",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    silence_needs=[needs.sampler_indices],
    explained_by=["reseeded-every-step", "same-batch-every-step"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A shuffling sampler begins a second epoch in the same order as the first.

    **Why it matters.** Every epoch has the same batches, and each rank sees the same part of the
    data for the whole run.

    ```python
    for epoch in range(epochs):  # and no sampler.set_epoch(epoch)
        for batch in loader:
    ```

    **Fix.** Call `sampler.set_epoch(epoch)`, or do not seed the shuffle anew in each epoch.

    **Not reported.** `shuffle=False`, validation, two datasets that are shuffled alike, and a
    resume or a new training.
    """
    shuffled = [p for p in loader_passes(rank) if p.is_training and _shuffles(p)]
    for index, later in enumerate(shuffled):
        recent = reversed(shuffled[max(0, index - _MOST_LOADERS) : index])
        earlier = next((each for each in recent if _has_same_source(each, later)), None)
        if earlier and _repeats(rank, earlier, later):
            epoch = later.start.details.get("epoch")
            remedy = "Do not seed the shuffle anew in each epoch."
            if epoch is not None and epoch == earlier.start.details.get("epoch"):
                remedy = "Call sampler.set_epoch(epoch) before each epoch."
            elif epoch is not None:
                remedy = "The sampler is told the epoch. Make the seed of its shuffle depend on it."
            yield Fault(
                step=later.start.step,
                ranks=[rank.number],
                message="The sampler shuffles, but this epoch has the same order as the one "
                "before.",
                sites=site(later.start)
                + site(sampler_declaration(rank, later.start.subject), "the sampler"),
                remedy=remedy,
            )
            break


def _shuffles(loader_pass: LoaderPass) -> bool:
    facts, order = loader_pass.start.details, _order(loader_pass)
    # A sampler of the user's that has an epoch means to vary with it.
    seems_to = facts["sampler"] in _RANDOM_SAMPLERS or ("epoch" in facts and order != sorted(order))
    return len(loader_pass.batches) > 1 and bool(facts.get("shuffle", seems_to))


def _has_same_source(earlier: LoaderPass, later: LoaderPass) -> bool:
    """Programs also build their loader, or even its dataset, anew in each epoch."""
    marks = [
        (
            p.start.subject,
            p.start.details.get("dataset_number"),
            content_hashes(p.batches[0].event),
        )
        for p in (earlier, later)
    ]
    return any(one and one == other for one, other in zip(*marks, strict=True))


def _repeats(rank: Rank, earlier: LoaderPass, later: LoaderPass) -> bool:
    pairs = list(zip(_order(earlier), _order(later), strict=False))
    return (
        len(pairs) >= _LEAST_SAMPLES
        and all(one == other for one, other in pairs)
        and earlier.batches[0].event.step < later.batches[0].event.step
        and not restarts_between(rank, earlier.batches[-1].event.seq, later.batches[1].event.seq)
    )


def _order(loader_pass: LoaderPass) -> list[int]:
    return [
        index for batch in loader_pass.batches for index in batch.event.outcome.get("indices", ())
    ]
