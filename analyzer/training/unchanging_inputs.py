"""A model's input that is the same in every step of a loop without a DataLoader, and its source.

The probe `input_sources` records the evidence in the first steps. `same-batch-every-step` decides.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.events import Event, ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import by_segment
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# The recorder looks at the variables in this many steps, and all of them must agree.
_SEARCHED_STEPS = 3
# Batches of one dataset have about the same norm, and each lies about as far from every other.
# Predictions and running averages change far less from step to step.
_MAX_NORM_RATIO = 2
_MIN_DISTANCE_RATIO = 0.35


class UnchangingInput(NamedTuple):
    """The first input of each step's first training forward pass, where that never changes."""

    first_repeat: ForwardEvent
    steps: int  # that have this input
    unused_variable: str  # one that gets a new batch in each step, which nothing uses; or empty
    parts_of_source: int  # how often it fits into the tensor that each step takes it from; or 0


def unchanging_input(rank: Rank) -> UnchangingInput | None:
    """Return the first training segment's input, unless it changes or its source is unknown."""
    sources = rank.of_kind(Kind.INPUT_SOURCE)
    if len(sources) < _SEARCHED_STEPS or sources[0].parent is None:
        return None
    first_repeat = sources[0].parent
    given = next(iter(first_repeat.tensors(Role.INPUT).values()), None)
    if given is None:
        return None
    steps = 0
    for step in by_segment(rank.steps[:-1] or rank.steps)[0]:
        hashes = []
        for forward in step.training_forwards:
            if forward.stack == first_repeat.stack:
                hashes += list(forward.hashes(Role.INPUT).values())[:1]
        if any(value != given.hash for value in hashes):
            return None
        steps += bool(hashes)
    if steps <= _SEARCHED_STEPS:
        return None
    parts = 0
    if not _has_other_data(rank, first_repeat):
        parts = min(source.details["parts"] for source in sources)
    return UnchangingInput(first_repeat, steps, _unused_variable(rank, sources, given), parts)


def _has_other_data(rank: Rank, forward: ForwardEvent) -> bool:
    """Return whether a call's other inputs change, or its module is called on other data too."""
    inputs = set()
    for step in rank.steps[: _SEARCHED_STEPS + 1]:
        for other in step.training_forwards:
            if other.name == forward.name:
                inputs.add(other.rollups(Role.INPUT))
    return len(inputs) > 1


def _unused_variable(rank: Rank, sources: Sequence[Event], given: RecordedTensor) -> str:
    forwards = []
    for step in rank.steps[: sources[-1].step + 2]:
        forwards += step.of_kind(Kind.FORWARD)
    if _loss_may_use_such_a_tensor(rank, forwards, given):
        return ""
    used: set[int] = set()
    for forward in forwards:
        used.update(forward.hashes(Role.INPUT).values())
        used.update(forward.hashes(Role.OUTPUT).values())

    by_name: dict[str, list[RecordedTensor]] = {}
    for source in sources:
        for (_, name), tensor in source.tensors(Role.OTHER_BATCH).items():
            by_name.setdefault(name, []).append(tensor)
    for name, values in by_name.items():
        unused = {value.hash for value in values} - used
        if len(unused) == len(sources) and _are_batches_like(given, values):
            return name
    return ""


def _loss_may_use_such_a_tensor(
    rank: Rank, forwards: list[ForwardEvent], given: RecordedTensor
) -> bool:
    """Return whether a tensor like the input may be a target, noise, or negative edges."""
    for forward in forwards:
        for output in forward.tensors(Role.OUTPUT).values():
            if output.layout == given.layout:
                return True
    if "int" not in given.layout["dtype"]:
        return False
    return any(graph.has_operation("Index", "IndexSelect") for graph in autograd_graphs(rank))


def _are_batches_like(given: RecordedTensor, others: list[RecordedTensor]) -> bool:
    for other in others:
        if not given.norm / _MAX_NORM_RATIO <= other.norm <= given.norm * _MAX_NORM_RATIO:
            return False
    from_given = min(_distance(given, other) for other in others)
    from_each_other = min(_distance(*pair) for pair in combinations(others, 2))
    return from_each_other > _MIN_DISTANCE_RATIO * from_given


def _distance(first: RecordedTensor, second: RecordedTensor) -> float:
    return float(np.linalg.norm(first.sketch - second.sketch))
