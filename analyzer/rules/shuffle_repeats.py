"""Compares the sampler's first indices in each shuffled epoch with those of the epoch before."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.checkpoints import restarts_between
from ranktrace._analyzer.training.data_loading import (
    LoaderPass,
    content_hashes,
    sampler_declaration,
    training_passes,
)

# A shorter order may recur by chance.
_MIN_SAMPLES = 8
# Up to this many loaders may take turns between two epochs of one.
_MAX_LOADERS = 4
_RANDOM_SAMPLERS = ("SubsetRandomSampler", "WeightedRandomSampler")


@rule(
    "shuffle-repeats",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    silence_needs=[needs.sampler_indices],
    explained_by=["reseeded-every-step", "same-batch-every-step"],
    also_reads=[Probe.CHECKPOINTS],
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
    shuffled = [loader_pass for loader_pass in training_passes(rank) if _shuffles(loader_pass)]
    for index, later in enumerate(shuffled):
        earlier = _previous_epoch(shuffled[max(0, index - _MAX_LOADERS) : index], later)
        if earlier and _repeats_order(rank, earlier, later):
            yield Fault(
                step=later.start.step,
                ranks=[rank.number],
                message="The sampler shuffles, but this epoch has the same order as the one "
                "before.",
                sites=site(later.start)
                + site(sampler_declaration(rank, later.loader), "the sampler"),
                remedy=_remedy(earlier, later),
            )
            return


def _shuffles(loader_pass: LoaderPass) -> bool:
    if len(loader_pass.batches) < 2:
        return False
    details = loader_pass.start.details
    if "shuffle" in details:
        return bool(details["shuffle"])
    if details["sampler"] in _RANDOM_SAMPLERS:
        return True
    # A sampler of the user's that has an epoch means to vary with it.
    indices = loader_pass.known_indices
    return "epoch" in details and indices != sorted(indices)


def _previous_epoch(recent: list[LoaderPass], later: LoaderPass) -> LoaderPass | None:
    """Return the last of some passes that has the loader, dataset or first batch of a later one.

    Programs also build their loader, or even its dataset, anew in each epoch.
    """
    first_batch = content_hashes(later.batches[0].event)
    for earlier in reversed(recent):
        if earlier.loader == later.loader:
            return earlier
        if later.dataset_number and earlier.dataset_number == later.dataset_number:
            return earlier
        if first_batch and content_hashes(earlier.batches[0].event) == first_batch:
            return earlier
    return None


def _repeats_order(rank: Rank, earlier: LoaderPass, later: LoaderPass) -> bool:
    pairs = list(zip(earlier.known_indices, later.known_indices, strict=False))
    return (
        len(pairs) >= _MIN_SAMPLES
        and all(one == other for one, other in pairs)
        and earlier.batches[0].event.step < later.batches[0].event.step
        and not restarts_between(rank, earlier.batches[-1].event.seq, later.batches[1].event.seq)
    )


def _remedy(earlier: LoaderPass, later: LoaderPass) -> str:
    epoch = later.start.details.get("epoch")
    if epoch is None:
        return "Do not seed the shuffle anew in each epoch."
    if epoch == earlier.start.details.get("epoch"):
        return "Call sampler.set_epoch(epoch) before each epoch."
    return "The sampler is told the epoch. Make the seed of its shuffle depend on it."
