"""Finds buffers and frozen parameters that differ between replicas from the start, and stay so.

No gradient and no update shows them, so they are in no sync point. Random features that each rank
has drawn for itself are the usual case, and a frozen backbone that only one rank has loaded.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import fingerprint_distance
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.replicas.inference import ReplicaGroup, activation_exchanges
from ranktrace._analyzer.distributed.replicas.sync_points import (
    ReplicaReading,
    SyncPoint,
    sync_points,
)
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Independent random draws are about 1.4 apart. Statistics of each rank's own data are far closer.
_UNRELATED_DISTANCE = 1.0
# Fewer elements are that far apart by chance.
_MIN_ELEMENTS = 16


class UnequalFixedState(NamedTuple):
    """Tensors that nothing changes, and that have unrelated values on the replicas."""

    point: SyncPoint  # the first forward pass
    names: list[str]


def unequal_fixed_state(run: Run) -> Iterator[UnequalFixedState]:
    """Yield such tensors for each group of ranks that replicate all that a model trains."""
    for replicas, points in sync_points(run).items():
        forwards = [point for point in points if point.role == Role.WEIGHT]
        if len(forwards) < 2 or (replicas.inferred is None and forwards[0].has_equal_buffers):
            continue
        first, last = forwards[0], forwards[-1]
        if first.differs or not _replicate_whole_model(replicas, first):
            continue
        if names := _unrelated_throughout(replicas, first, last):
            yield UnequalFixedState(first, names)


def _replicate_whole_model(replicas: ReplicaGroup, point: SyncPoint) -> bool:
    """Return whether the ranks are data parallel. Those that split a model split its tables too."""
    rank, event, reading = point.first
    step = rank.steps[event.step]
    if activation_exchanges(step):
        return False
    if any(wrap.details["broadcast_buffers"] for wrap in wraps_of(rank, reading.owner)):
        return False
    if replicas.inferred is None:
        return True
    for backward in step.of_kind(Kind.BACKWARD):
        for owner, name in backward.hashes(Role.GRADIENT):
            if owner == reading.owner and name not in replicas.inferred:
                return False
    return True


def _unrelated_throughout(replicas: ReplicaGroup, first: SyncPoint, last: SyncPoint) -> list[str]:
    """Compare the lowest rank with the highest, since a seed or a load sets one apart from all."""
    numbers = (first.ranks[0], first.ranks[-1])
    if not set(numbers) <= set(last.ranks):
        return []
    ours, theirs = (_fixed_tensors(replicas, first.by_rank[number]) for number in numbers)
    at_end = _fixed_tensors(replicas, last.by_rank[numbers[0]])
    theirs_at_end = _fixed_tensors(replicas, last.by_rank[numbers[1]])
    names = []
    for name, tensor in ours.items():
        if not all(name in tensors for tensors in (theirs, at_end, theirs_at_end)):
            continue
        is_fixed = tensor.same_as(at_end[name]) and theirs[name].same_as(theirs_at_end[name])
        if is_fixed and _are_unrelated(tensor, theirs[name]):
            names.append(name)
    return names


def _fixed_tensors(replicas: ReplicaGroup, replica: ReplicaReading) -> dict[str, RecordedTensor]:
    """Return the buffers, and the parameters that no sync point compares."""
    rank, event, reading = replica
    tensors = {}
    statistics = running_statistics(rank, reading.owner)
    for (_, name), tensor in event.tensors(Role.BUFFER, reading.owner).items():
        if name not in statistics:
            tensors[name] = tensor
    if replicas.inferred is not None:
        for name, tensor in reading.tensors().items():
            if name not in replicas.inferred:
                tensors[name] = tensor
    return tensors


def _are_unrelated(ours: RecordedTensor, theirs: RecordedTensor) -> bool:
    layout = ours.layout
    if layout != theirs.layout or "float" not in layout["dtype"] or "whole_shape" in layout:
        return False
    if math.prod(layout["shape"]) < _MIN_ELEMENTS:
        return False
    return fingerprint_distance(ours.fingerprint, theirs.fingerprint) > _UNRELATED_DISTANCE
