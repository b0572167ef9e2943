"""Finds DataLoader workers whose batches, taken in turn, are equal within each round."""

from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.data_loading import (
    LoadedBatch,
    content_hashes,
    sampler_declaration,
    training_passes,
)
from ranktrace._tracer.format.vocabulary import Role

# A round is one batch from each worker. It takes two to tell a repeat from a constant.
_MIN_ROUNDS = 2
# The fault shows in every round, so the first ones are enough.
_MAX_ROUNDS = 16


@rule(
    "workers-repeat-each-other",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    silence_needs=[needs.training_loader, needs.batch_values, needs.whole_batches],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """All workers of a loader give the same batches, or the same random part of them.

    **Why it matters.** Each worker gets a copy of the dataset. An iterable one is then read once
    by each, and a generator that the dataset holds gives each the same numbers.

    ```python
    self.rng = np.random.default_rng(0)  # in a dataset, with num_workers=4
    ```

    **Fix.** Split the stream, or seed the generator, by `get_worker_info()`.

    **Not reported.** A tensor that is the same in all batches, and a sampler that repeats its
    batches. Equal noise cannot be seen once it has been added to different samples.
    """
    for loader_pass in training_passes(rank):
        workers = loader_pass.start.details["workers"]
        batches = loader_pass.batches[: workers * _MAX_ROUNDS]
        if workers < 2 or len(batches) < workers * _MIN_ROUNDS:
            continue
        if batches[0].has_same_indices(batches[1]):
            continue  # the sampler asks for the same samples again
        # In a fixed order, the labels of sorted data may come in rounds too.
        is_shuffled = loader_pass.start.details.get("shuffle")
        if _repeat_whole_batches(batches, workers):
            repeated = "batches"
        elif is_shuffled and _repeat_a_float_tensor(batches, workers):
            repeated = "random values with different samples"
        else:
            continue
        yield Fault(
            step=batches[1].event.step,
            ranks=[rank.number],
            message=f"The loader's {workers} workers give the same {repeated}.",
            sites=site(sampler_declaration(rank, loader_pass.loader)) + site(batches[1].event),
            remedy="Split the stream, or seed the dataset's generator, by "
            "torch.utils.data.get_worker_info().",
        )
        return


def _repeat_whole_batches(batches: list[LoadedBatch], workers: int) -> bool:
    contents = [content_hashes(batch.event) for batch in batches]
    return all(contents) and _comes_in_rounds(contents, workers)


def _repeat_a_float_tensor(batches: list[LoadedBatch], workers: int) -> bool:
    hashes_by_batch = [batch.event.column(Role.BATCH, "hash") for batch in batches]
    for key, tensor in batches[0].event.tensors(Role.BATCH).items():
        values = [hashes.get(key) for hashes in hashes_by_batch]
        if "float" in tensor.layout["dtype"] and _comes_in_rounds(values, workers):
            return True
    return False


def _comes_in_rounds(values: Sequence[object], workers: int) -> bool:
    """Return whether the values are equal within each whole round, and new in the next."""
    seen: set[object] = set()
    for start in range(0, len(values) - workers + 1, workers):
        distinct = set(values[start : start + workers])
        if len(distinct) > 1 or distinct <= seen:
            return False
        seen |= distinct
    return True
