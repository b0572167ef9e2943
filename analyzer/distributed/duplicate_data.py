"""Finds data-parallel ranks that train on the same data, for `same-data-on-all-ranks`.

Data is compared by hash. The loaded batch is preferred to the model's input, since noise that each
rank adds in between would hide that the batches are equal.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ranktrace._analyzer.trace.events import Event, ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import content_hashes
from ranktrace._tracer.format.vocabulary import Kind, Role

# Ranks that are given the same data are so from the start, so the first steps are enough.
_STEPS_COMPARED = 8

_Hashes = tuple[int, ...]  # empty if unknown


def ranks_with_same_data(ranks: list[Rank]) -> list[list[Rank]]:
    """Return each set of two or more of these ranks that train on the same data."""
    step_count = min(_STEPS_COMPARED, *(rank.step_count for rank in ranks))
    groups = _group_by(_training_data, ranks, step_count)
    return groups or _group_by(_tensors_in_and_out, ranks, step_count)


def _group_by(
    hashes_of: Callable[[Step], _Hashes], ranks: list[Rank], step_count: int
) -> list[list[Rank]]:
    by_data: dict[object, list[Rank]] = defaultdict(list)
    for rank in ranks:
        steps = rank.steps[:step_count]
        data = tuple(hashes_of(step) for step in steps)
        if all(data) and _has_changing_data(steps):
            by_data[data].append(rank)
    return [group for group in by_data.values() if len(group) > 1 and not _have_own_targets(group)]


def _has_changing_data(steps: Sequence[Step]) -> bool:
    """One fixed input, such as a graph, is rightly the same on all ranks."""
    distinct = {_training_data(step) for step in steps}
    return any(distinct) and (len(steps) == 1 or len(distinct) > 1)


def _training_data(step: Step) -> _Hashes:
    """Hash a step's last batch if it goes into the model whole, and else the model's inputs."""
    forwards = [forward for forward in step.training_forwards if _is_given_data(forward, step)]
    if not forwards:
        return ()
    batches = [batch for batch in step.of_kind(Kind.BATCH) if batch.seq < forwards[-1].seq]
    if batches and content_hashes(batches[-1]) and _is_passed_whole(batches[-1], forwards[-1]):
        return content_hashes(batches[-1])
    return content_hashes(forwards[0])


def _is_given_data(forward: ForwardEvent, step: Step) -> bool:
    """Plain values alone may be a flag or the step's number, unless the loader gives such."""
    if forward.readings_of(Role.INPUT) or forward.outcome.get("unread"):
        return True
    batches = step.of_kind(Kind.BATCH)
    loads_plain_values = any(batch.readings_of(Role.PLAIN_BATCH) for batch in batches)
    return loads_plain_values and bool(forward.readings_of(Role.PLAIN_INPUT))


def _is_passed_whole(batch: Event, forward: ForwardEvent) -> bool:
    """Return whether an input has the shape of a part of the batch, and so is no slice of it."""
    input_shapes = [tensor.layout["shape"] for tensor in forward.tensors(Role.INPUT).values()]
    batch_shapes = [tensor.layout["shape"] for tensor in batch.tensors(Role.BATCH).values()]
    return any(len(shape) > 1 and shape in input_shapes for shape in batch_shapes)


def _tensors_in_and_out(step: Step) -> _Hashes:
    """Hash only tensors, including the outputs.

    A string or number that differs and changes no output, such as the rank, is not data.
    """
    hashes: _Hashes = ()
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
    """Return whether equal outputs give different losses, and no loader shows equal batches."""

    def agree_on(kind: Kind, hashes_of: Callable[[Event], _Hashes]) -> bool:
        variants = {tuple(map(hashes_of, rank.steps[0].of_kind(kind))) for rank in ranks}
        return len(variants) == 1 and any(variants.pop())

    same_outputs = agree_on(Kind.FORWARD, lambda forward: forward.rollups(Role.OUTPUT))
    same_losses = agree_on(Kind.BACKWARD, lambda backward: backward.rollups(Role.LOSS))
    return same_outputs and not same_losses and not agree_on(Kind.BATCH, content_hashes)
