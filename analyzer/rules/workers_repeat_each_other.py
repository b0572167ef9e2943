from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.data_loading import (
    content_hashes,
    loader_passes,
    sampler_declaration,
)
from ranktrace._tracer.format.vocabulary import Role

_LEAST_ROUNDS, _MOST_ROUNDS = 2, 16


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
    for loader_pass in (each for each in loader_passes(rank) if each.is_training):
        start, workers = loader_pass.start, loader_pass.start.details["workers"]
        batches = [each.event for each in loader_pass.batches[: workers * _MOST_ROUNDS]]
        if workers < 2 or len(batches) < workers * _LEAST_ROUNDS:
            continue
        if batches[0].outcome.get("indices", 0) == batches[1].outcome.get("indices", 1):
            continue  # the sampler asks for the same samples again
        contents = [content_hashes(batch) for batch in batches]
        is_whole = all(contents) and _comes_in_rounds(contents, workers)
        # In a fixed order, the labels of sorted data may come in rounds too.
        if is_whole or (start.details.get("shuffle") and _has_repeated_part(batches, workers)):
            yield Fault(
                step=batches[1].step,
                ranks=[rank.number],
                message=f"The loader's {workers} workers give the same "
                f"{'batches' if is_whole else 'random values with different samples'}.",
                sites=site(sampler_declaration(rank, start.subject)) + site(batches[1]),
                remedy="Split the stream, or seed the dataset's generator, by "
                "torch.utils.data.get_worker_info().",
            )
            break


def _has_repeated_part(batches: list[Event], workers: int) -> bool:
    hashes = [batch.column(Role.BATCH, "hash") for batch in batches]
    return any(
        _comes_in_rounds([each.get(key) for each in hashes], workers)
        for key, tensor in batches[0].tensors(Role.BATCH).items()
        if "float" in tensor.layout["dtype"]
    )


def _comes_in_rounds(values: Sequence[object], workers: int) -> bool:
    """Workers take turns: the values are equal within each round, and new in the next."""
    rounds = [set(values[at : at + workers]) for at in range(0, len(values) - workers + 1, workers)]
    return all(len(each) == 1 for each in rounds) and len(set().union(*rounds)) == len(rounds)
