from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.data_loading import LoaderPass, loader_passes, sampler_declaration
from ranktrace._analyzer.words import some_of

_FAR_BELOW = 0.7
_SHARE_REPEATED = 0.1


class _Epoch(NamedTuple):
    step: int
    seq: int
    facts: dict[str, Any]
    is_exhausted: bool
    samples: int
    batch_size: int
    indices: list[int]  # as far as they were recorded
    padding_starts: int  # among the indices, at the earliest: with the last batch


@rule(
    "samplers-do-not-partition",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.data_parallelism, needs.loader],
    silence_needs=[needs.sampler_indices],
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

    **Not reported.** Padding, `drop_last`, an explicit `num_samples`, drawing with replacement,
    repeated augmentation, a resumed epoch, and a dataset for each rank.
    """
    for ranks in data_parallel_groups(run):
        for number, passes in enumerate(zip(*map(_epochs, ranks), strict=False)):
            if len({each.facts["length"] for each in passes}) > 1:
                continue
            # A resumed epoch skips what it has done.
            restored = [] if number else state_loads(ranks[0], "optimizer", before=passes[0].seq)
            is_whole = not number and not any(load.details.get("updates") for load in restored)
            found = _different_shuffles(passes) or _overlap(passes)
            if found := found or (_left_out(passes) if is_whole else None):
                start = ranks[0].event(passes[0].step, passes[0].seq)
                yield Fault(
                    step=start.step,
                    ranks=[rank.number for rank in ranks],
                    message=found[0],
                    sites=site(sampler_declaration(ranks[0], start.subject)) + site(start),
                    remedy=found[1],
                )
                break


@cross_rank_summary
def _epochs(rank: Rank) -> list[_Epoch]:
    return [_epoch(each) for each in loader_passes(rank) if each.is_training]


def _epoch(loader_pass: LoaderPass) -> _Epoch:
    start, outcomes = loader_pass.start, [batch.event.outcome for batch in loader_pass.batches]
    indices = [index for each in outcomes for index in each.get("indices", ())]
    return _Epoch(
        start.step,
        start.seq,
        start.details,
        loader_pass.is_exhausted,
        loader_pass.samples,
        outcomes[0].get("samples", 0),
        indices,
        len(indices) - len(outcomes[-1].get("indices", ())),
    )


def _different_shuffles(passes: Sequence[_Epoch]) -> tuple[str, str] | None:
    facts = [each.facts for each in passes]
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


def _overlap(passes: Sequence[_Epoch]) -> tuple[str, str] | None:
    """For any sampler that deals out one epoch, and gives no rank a sample twice."""
    facts = passes[0].facts
    length, seen = facts["length"] or 0, sum(each.samples for each in passes)
    is_dealt_out = _FAR_BELOW * length < seen < length / _FAR_BELOW
    is_drawn = facts.get("explicit_length") or facts.get("replacement")
    if is_drawn or not is_dealt_out or not all(each.is_exhausted for each in passes):
        return None
    places: dict[int, list[int]] = defaultdict(list)
    for each in passes:
        indices = each.indices if seen == length else each.indices[: each.padding_starts]
        if len(set(indices)) < len(indices):
            return None
        for place, index in enumerate(indices):
            places[index].append(place)
    # Repeated augmentation gives a sample to several ranks at once, on purpose.
    repeated = sum(max(each) - min(each) > 1 for each in places.values())
    if repeated < max(len(passes), _SHARE_REPEATED * len(places)):
        return None
    return (
        f"In one epoch, {repeated:,} of the first {len(places):,} samples go to more than one "
        "rank, and others to none.",
        "Shuffle with the same seed on every rank, and only then take each rank's share.",
    )


def _left_out(passes: Sequence[_Epoch]) -> tuple[str, str] | None:
    facts = passes[0].facts
    is_torchs = facts["sampler"] in ("DistributedSampler", "RandomSampler", "SequentialSampler")
    if not (
        is_torchs and facts["length"] and all(each.is_exhausted for each in passes)
    ) or facts.get("explicit_length"):
        return None
    seen = sum(each.samples for each in passes)
    dropped = sum(each.batch_size for each in passes)
    if not seen or seen + dropped > _FAR_BELOW * facts["length"] + dropped / 2:
        return None
    remedy = "Shard the data once: do not give a framework a loader that is already sharded."
    if facts.get("num_replicas", 0) > len(passes):
        remedy = f"Give the sampler num_replicas={len(passes)}, the ranks that average gradients."
    return (
        f"In one epoch all ranks together load {seen:,} of the dataset's {facts['length']:,} "
        "samples.",
        remedy,
    )
