from collections import defaultdict
from collections.abc import Callable, Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.same_data import remedy_for_same_data
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import content_hashes, sampler_declaration
from ranktrace._tracer.format.vocabulary import Kind, Role

_STEPS_LOOKED_AT = 8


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
        count = min(_STEPS_LOOKED_AT, *(rank.step_count for rank in ranks))
        alike = _alike(ranks, count, _data) or _alike(ranks, count, _tensors_in_and_out)
        twins = [rank for each in alike for rank in each]
        if twins:
            rank = twins[0]
            batch = next(iter(rank.steps[0].of_kind(Kind.BATCH)), None)
            remedy, seeding = remedy_for_same_data(alike[0])
            yield Fault(
                step=0,
                ranks=sorted(each.number for each in twins),
                message="These ranks average their gradients, but train on the same batches.",
                sites=seeding
                + site(sampler_declaration(rank, batch.subject) if batch else None)
                + site(batch)
                + site(rank.steps[0].training_forwards[0]),
                consequence=f"As a result {len(ranks)} ranks do the work of "
                f"{len(ranks) - len(twins) + len(alike)}.",
                remedy=remedy,
            )


def _alike(
    ranks: list[Rank], count: int, hashes: Callable[[Step], tuple[int, ...]]
) -> list[list[Rank]]:
    sharers: dict[object, list[Rank]] = defaultdict(list)
    for rank in ranks:
        data = tuple(hashes(step) for step in rank.steps[:count])
        given = {_data(step) for step in rank.steps[:count]}
        if any(given) and all(data) and (count == 1 or len(given) > 1):
            sharers[data].append(rank)
    return [each for each in sharers.values() if len(each) > 1 and not _have_own_targets(each)]


def _tensors_in_and_out(step: Step) -> tuple[int, ...]:
    """A string or number that differs and changes no output, such as the rank, is not data."""
    hashes: tuple[int, ...] = ()
    for forward in step.training_forwards:
        if not forward.readings_of(Role.OUTPUT):
            return ()
        hashes += forward.rollups(Role.INPUT) + forward.rollups(Role.OUTPUT)
    if not hashes:
        return ()
    for batch in step.of_kind(Kind.BATCH):
        hashes += batch.rollups(Role.BATCH)
    return hashes


def _have_own_targets(ranks: list[Rank]) -> bool:
    """The same outputs give different losses, and no loader shows that the batches are the same."""

    def agree_on(kind: Kind, hashes: Callable[[Event], tuple[int, ...]]) -> bool:
        seen = {tuple(map(hashes, rank.steps[0].of_kind(kind))) for rank in ranks}
        return len(seen) == 1 and any(seen.pop())

    same_outputs = agree_on(Kind.FORWARD, lambda forward: forward.rollups(Role.OUTPUT))
    same_losses = agree_on(Kind.BACKWARD, lambda backward: backward.rollups(Role.LOSS))
    return same_outputs and not (same_losses or agree_on(Kind.BATCH, content_hashes))


def _data(step: Step) -> tuple[int, ...]:
    """The loaded batches if they go into the model whole, so that added noise hides nothing."""
    forwards = [forward for forward in step.training_forwards if _is_given_data(forward, step)]
    if not forwards:
        return ()
    batches = [batch for batch in step.of_kind(Kind.BATCH) if batch.seq < forwards[-1].seq][-1:]
    shapes = [tensor.layout["shape"] for tensor in forwards[-1].tensors(Role.INPUT).values()]
    for batch in batches:
        if content_hashes(batch) and any(
            len(shape := t.layout["shape"]) > 1 and shape in shapes
            for t in batch.tensors(Role.BATCH).values()
        ):
            return content_hashes(batch)
    return content_hashes(forwards[0])


def _is_given_data(forward: Event, step: Step) -> bool:
    """Plain values alone may be a flag or the step's number, unless the loader gives such."""
    if forward.readings_of(Role.INPUT) or forward.outcome.get("unread"):
        return True
    loads_plain = any(batch.readings_of(Role.PLAIN_BATCH) for batch in step.of_kind(Kind.BATCH))
    return loads_plain and bool(forward.readings_of(Role.PLAIN_INPUT))
