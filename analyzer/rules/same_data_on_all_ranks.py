"""Reports the data-parallel ranks that `distributed/same_data.py` finds to share their data."""

from collections.abc import Iterator
from itertools import chain

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.same_data import ranks_with_same_data, remedy_for_same_data
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.training.data_loading import sampler_declaration
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "same-data-on-all-ranks",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.data_parallelism, needs.forward],
    silence_needs=[needs.input_values, needs.whole_inputs],
    explained_by=["gradients-averaged-across-models"],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks that average their gradients train on the same inputs.

    **Why it matters.** Each repeats the other's work. The job costs as much as all its ranks, and
    its batch is no larger than one rank's.

    ```python
    loader = DataLoader(dataset, shuffle=True)  # with one seed on all ranks
    ```

    **Fix.** Use a `DistributedSampler`, or shard an iterable dataset by rank. Where the data is
    drawn at random, seed each rank differently.

    **Not reported.** Tensor-parallel and pipeline peers, a sampler's padding, a batch that each
    rank takes its slice of, equal inputs with different targets, and one fixed input such as a
    graph.
    """
    for ranks in data_parallel_groups(run):
        groups = ranks_with_same_data(ranks)
        if not groups:
            continue
        redundant = sum(len(group) - 1 for group in groups)
        remedy, seeding_sites = remedy_for_same_data(groups[0])
        yield Fault(
            step=0,
            ranks=sorted(rank.number for rank in chain.from_iterable(groups)),
            message="These ranks average their gradients, but train on the same batches.",
            sites=seeding_sites + _data_sites(groups[0][0]),
            consequence=f"As a result {len(ranks)} ranks do the work of {len(ranks) - redundant}.",
            remedy=remedy,
        )


def _data_sites(rank: Rank) -> list[Site]:
    """Return the lines that build the loader, fetch the first batch and give it to the model."""
    step = rank.steps[0]
    sites = []
    if batches := step.of_kind(Kind.BATCH):
        sites = site(sampler_declaration(rank, batches[0].subject)) + site(batches[0])
    return sites + site_of_first(step.training_forwards)
