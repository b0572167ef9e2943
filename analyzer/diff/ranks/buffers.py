"""Compares the buffers of replicas.

Nothing promises that buffers agree: counters, meters and caches are each rank's own, though they
may agree for a while. So a buffer that differs counts only if the trace shows that it is shared.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import compare_tensors
from ranktrace._analyzer.compare.divergence import ComparisonSite, Observation, RankEvent
from ranktrace._analyzer.compare.tolerance import SIGNIFICANT_BITS
from ranktrace._analyzer.compare.unsharded import (
    UnshardedTensor,
    local_tensors,
    single_element_change,
)
from ranktrace._analyzer.distributed.collectives import SAME_RESULT_FOR_ALL
from ranktrace._analyzer.distributed.replicas.sync_points import ReplicaReading, SyncPoint
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._tracer.format.vocabulary import Kind, Role

# The role of the buffers that are read together with the weights of each role.
_BUFFER_ROLES: dict[str, Role] = {
    Role.WEIGHT: Role.BUFFER,
    Role.UPDATED_WEIGHT: Role.UPDATED_BUFFER,
}
# A buffer that has had this many values, the same on all ranks, does not agree by chance.
_VALUES_THAT_SHOW_SHARING = 3


class SharedSyncPoint(NamedTuple):
    """A point at which replicas must agree, with those of its ranks that are to be compared."""

    point: SyncPoint
    ranks: list[int]


def compare_buffers(points: Sequence[SharedSyncPoint]) -> Iterator[Observation]:
    """Compare the buffers at these points. Each buffer is judged once, when it first differs."""
    history: list[ReplicaReading] = []  # of the lowest rank
    judged: set[str] = set()
    for point, (lowest, *others) in points:
        role = _BUFFER_ROLES.get(point.role)
        ours = point.by_rank[lowest]
        if role is None or ours.event.kind == Kind.EXIT:
            continue
        readings = ours.event.readings_of(role, ours.reading.owner)
        if not readings:
            continue
        if not history:  # BatchNorm's statistics follow from each rank's own data
            judged |= running_statistics(ours.rank, ours.reading.owner)
        if len(judged) >= sum(reading.count for reading in readings):
            return

        for number in others:
            theirs = point.by_rank[number]
            if theirs.event.rollups(role) == ours.event.rollups(role):
                continue
            a, b = _buffers_of(ours), _buffers_of(theirs)
            unjudged = [name for name in a if name in b and name not in judged]
            differing = [name for name in unjudged if a[name].hashes != b[name].hashes]
            judged.update(differing)
            shared = [name for name in differing if _is_shared(name, a[name], b[name], history)]
            if not shared:
                continue
            differences = compare_tensors(
                {name: a[name].first_shard.tensor for name in shared},
                {name: b[name].first_shard.tensor for name in shared},
            )
            calls = {rank: replica.event for rank, replica in point.by_rank.items()}
            other = RankEvent(theirs.rank, theirs.event)
            site = ComparisonSite(lowest, ours.event, other, calls, point.replicas)
            yield from site.observe_tensors(role, differences)
        history.append(ours)


def _buffers_of(replica: ReplicaReading) -> dict[str, UnshardedTensor]:
    role = _BUFFER_ROLES[replica.reading.role]
    return local_tensors(replica.rank, replica.event, role, replica.reading.owner)


def _is_shared(
    name: str, ours: UnshardedTensor, theirs: UnshardedTensor, history: Sequence[ReplicaReading]
) -> bool:
    """Whether a buffer that now differs was meant to be the same on both ranks.

    It was if it is a collective's result, if it has changed alike before, or if it is a constant
    in which only one element differs.
    """
    is_float = ours.dtype in SIGNIFICANT_BITS
    if ours.shape != theirs.shape or not is_float or math.prod(ours.shape) < 2:
        return False
    current = {copy.first_shard.tensor.hash for copy in (ours, theirs) if copy.norm}
    if current & _received_earlier_in_step(ours) & _received_earlier_in_step(theirs):
        return True
    earlier = set()
    for replica in history:
        buffer = _buffers_of(replica).get(name)
        if buffer and buffer.shape == ours.shape:
            earlier.add(buffer.first_shard.tensor.hash)
    if len(earlier) >= _VALUES_THAT_SHOW_SHARING:
        return True
    return bool(earlier & current) and single_element_change(ours, theirs) is not None


def _received_earlier_in_step(buffer: UnshardedTensor) -> set[int]:
    """Return the hashes of the collective results that all ranks got before a buffer was read."""
    rank, event, reading, _ = buffer.first_shard
    hashes: set[int] = set()
    for call in rank.steps[event.step].of_kind(Kind.COLLECTIVE):
        if call.subject in SAME_RESULT_FOR_ALL and call.seq < event.position(reading.role):
            hashes.update(call.column(Role.RECEIVED, "hash").values())
    return hashes
