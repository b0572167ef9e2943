"""Compares the samplers of data-parallel ranks: their seeds, overlap and coverage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.data_loading import (
    LoaderPass,
    sampler_declaration,
    training_passes,
)
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.event_details import LoaderPassDetails

# Padding and `drop_last` change the size of an epoch a little. Below this share of the dataset, or
# above its inverse, the ranks are not dealing out the dataset once.
_MIN_SHARE_OF_DATASET = 0.7
# Padding also repeats a few samples, so at least this share must go to more than one rank.
_MIN_SHARE_REPEATED = 0.1
# These samplers are known to go through the whole dataset, unless they are told a length.
_WHOLE_DATASET_SAMPLERS = ("DistributedSampler", "RandomSampler", "SequentialSampler")


class _Epoch(NamedTuple):
    """One rank's training pass over a loader. It holds no events, so a worker can send it."""

    start_step: int
    start_seq: int
    loader: LoaderPassDetails
    is_exhausted: bool
    samples: int
    batch_size: int
    indices: list[int]  # as far as they were recorded
    last_batch_start: int  # among the indices; any padding lies in the last batch


class _SamplingProblem(NamedTuple):
    message: str
    remedy: str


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
        for number, epochs in enumerate(zip(*map(_epochs, ranks), strict=False)):
            if len({epoch.loader["length"] for epoch in epochs}) > 1:
                continue  # each rank has a dataset of its own
            problem = _different_seeds(epochs) or _overlapping_shares(epochs)
            # A resumed epoch skips what it has done, and any later epoch may be a resumed one.
            if not problem and number == 0 and not _is_resumed(ranks[0], epochs[0]):
                problem = _most_samples_left_out(epochs)
            if problem:
                start = ranks[0].event(epochs[0].start_step, epochs[0].start_seq)
                yield Fault(
                    step=start.step,
                    ranks=[rank.number for rank in ranks],
                    message=problem.message,
                    sites=site(sampler_declaration(ranks[0], start.subject)) + site(start),
                    remedy=problem.remedy,
                )
                break


@cross_rank_summary
def _epochs(rank: Rank) -> list[_Epoch]:
    return [_summarise(loader_pass) for loader_pass in training_passes(rank)]


def _summarise(loader_pass: LoaderPass) -> _Epoch:
    indices = loader_pass.known_indices
    last_batch_indices = loader_pass.batches[-1].indices or []
    return _Epoch(
        start_step=loader_pass.start.step,
        start_seq=loader_pass.start.seq,
        loader=loader_pass.start.details,
        is_exhausted=loader_pass.is_exhausted,
        samples=loader_pass.samples,
        batch_size=loader_pass.batches[0].samples or 0,
        indices=indices,
        last_batch_start=len(indices) - len(last_batch_indices),
    )


def _is_resumed(rank: Rank, epoch: _Epoch) -> bool:
    loads = state_loads(rank, "optimizer", before=epoch.start_seq)
    return any(load.details.get("updates") for load in loads)


def _different_seeds(epochs: Sequence[_Epoch]) -> _SamplingProblem | None:
    """Find distributed samplers that each take their share of another shuffle."""
    seeds = set()
    for epoch in epochs:
        loader = epoch.loader
        if not loader.get("shuffle") or loader.get("num_replicas", 1) <= 1 or "seed" not in loader:
            return None
        seeds.add(loader["seed"] + loader.get("epoch", 0))
    if len(seeds) == 1:
        return None
    listed = some_of([str(seed) for seed in sorted(seeds)])
    return _SamplingProblem(
        f"The ranks' samplers shuffle with different seeds ({listed}), so their shares overlap "
        "and miss samples.",
        "Give the sampler the same seed and the same epoch on every rank.",
    )


def _overlapping_shares(epochs: Sequence[_Epoch]) -> _SamplingProblem | None:
    """Find samples that several ranks get, from any sampler that deals out the dataset once."""
    loader = epochs[0].loader
    if loader.get("explicit_length") or loader.get("replacement"):
        return None
    length = loader["length"] or 0
    loaded = sum(epoch.samples for epoch in epochs)
    is_about_one_dataset = _MIN_SHARE_OF_DATASET * length < loaded < length / _MIN_SHARE_OF_DATASET
    if not is_about_one_dataset or not all(epoch.is_exhausted for epoch in epochs):
        return None

    positions_by_sample: dict[int, list[int]] = defaultdict(list)
    for epoch in epochs:
        indices = epoch.indices if loaded == length else epoch.indices[: epoch.last_batch_start]
        if len(set(indices)) < len(indices):
            return None  # a sampler that repeats within a rank is not meant to partition
        for position, sample in enumerate(indices):
            positions_by_sample[sample].append(position)
    # Repeated augmentation gives a sample to several ranks at about the same position, on purpose.
    repeated = sum(max(each) - min(each) > 1 for each in positions_by_sample.values())
    if repeated < max(len(epochs), _MIN_SHARE_REPEATED * len(positions_by_sample)):
        return None
    return _SamplingProblem(
        f"In one epoch, {repeated:,} of the first {len(positions_by_sample):,} samples go to more "
        "than one rank, and others to none.",
        "Shuffle with the same seed on every rank, and only then take each rank's share.",
    )


def _most_samples_left_out(epochs: Sequence[_Epoch]) -> _SamplingProblem | None:
    """Find an epoch that covers far less than the dataset, as when the data is sharded twice."""
    loader = epochs[0].loader
    length = loader["length"]
    if loader["sampler"] not in _WHOLE_DATASET_SAMPLERS or loader.get("explicit_length"):
        return None
    if not length or not all(epoch.is_exhausted for epoch in epochs):
        return None
    loaded = sum(epoch.samples for epoch in epochs)
    # `drop_last` leaves out half a batch on each rank, on average.
    dropped = sum(epoch.batch_size for epoch in epochs) / 2
    if not loaded or loaded + dropped > _MIN_SHARE_OF_DATASET * length:
        return None
    remedy = "Shard the data once: do not give a framework a loader that is already sharded."
    if loader.get("num_replicas", 0) > len(epochs):
        remedy = f"Give the sampler num_replicas={len(epochs)}, the ranks that average gradients."
    return _SamplingProblem(
        f"In one epoch all ranks together load {loaded:,} of the dataset's {length:,} samples.",
        remedy,
    )
