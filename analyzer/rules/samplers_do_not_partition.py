from collections.abc import Iterator

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..loading import LoaderPass, loader_passes, origin_of_loader
from ..partners import data_parallel_groups
from ..rule import rule
from ..run import Run
from ..words import some_of

_FAR_BELOW = 0.7


@rule(
    "samplers-do-not-partition",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.data_parallelism, needs.loader],
    explained_by=["same-data-on-all-ranks"],
)
def check(run: Run) -> Iterator[Fault]:
    """The ranks' samplers do not divide the dataset among them.

    **Why it matters.** With different seeds each rank takes its share of another shuffle, so an
    epoch repeats some samples and misses others. Sharding twice leaves most of the data out.

    ```python
    sampler = DistributedSampler(dataset, seed=rank)
    ```

    **Fix.** Give the sampler one seed on all ranks, and shard once: either by the sampler or by
    the framework.

    **Not reported.** Padding, `drop_last`, an explicit `num_samples`, and a dataset for each rank.
    """
    for ranks in data_parallel_groups(run):
        firsts = [
            next((each for each in loader_passes(rank) if each.is_training), None) for rank in ranks
        ]
        passes = [each for each in firsts if each]
        if len(passes) < len(ranks) or len({each.start.details["length"] for each in passes}) > 1:
            continue
        if found := _different_shuffles(passes) or _left_out(passes):
            start = passes[0].start
            yield Fault(
                step=start.step,
                ranks=[rank.number for rank in ranks],
                message=found[0],
                sites=site(origin_of_loader(ranks[0], start.subject)) + site(start),
                remedy=found[1],
            )


def _different_shuffles(passes: list[LoaderPass]) -> tuple[str, str] | None:
    facts = [each.start.details for each in passes]
    if not all(
        each.get("shuffle") and each.get("num_replicas", 1) > 1 and "seed" in each for each in facts
    ):
        return None
    seeds = sorted({each["seed"] + each.get("epoch", 0) for each in facts})
    if len(seeds) == 1:
        return None
    return (
        f"The ranks' samplers shuffle with different seeds ({some_of(list(map(str, seeds)))}), so "
        "their shares overlap and miss samples.",
        "Give the sampler the same seed and the same epoch on every rank.",
    )


def _left_out(passes: list[LoaderPass]) -> tuple[str, str] | None:
    facts = passes[0].start.details
    is_torchs = facts["sampler"] in ("DistributedSampler", "RandomSampler", "SequentialSampler")
    if not (
        is_torchs and facts["length"] and all(each.is_exhausted for each in passes)
    ) or facts.get("explicit_length"):
        return None
    seen = sum(each.samples for each in passes)
    dropped = sum(each.batches[0].event.outcome.get("samples", 0) for each in passes)
    if not seen or seen + dropped > _FAR_BELOW * facts["length"] + dropped / 2:
        return None
    return (
        f"In one epoch all ranks together load {seen:,} of the dataset's {facts['length']:,} "
        "samples.",
        "Shard the data once: do not give a framework a loader that already has a "
        "DistributedSampler.",
    )
