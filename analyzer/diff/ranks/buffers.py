"""The buffers of replicas. Nothing promises that they agree, so the trace must show it."""

import math
from collections.abc import Sequence

from ranktrace._analyzer.compare.distance import compare_tensors
from ranktrace._analyzer.compare.unsharded import Whole, as_read
from ranktrace._analyzer.diff.explain.first_tensor import lone_change
from ranktrace._analyzer.diff.result import DiffResult, RankEvent
from ranktrace._analyzer.diff.runs.precision import BITS
from ranktrace._analyzer.distributed.collectives import SAME_RESULT_FOR_ALL
from ranktrace._analyzer.distributed.replicas.sync_points import ReplicaReading, SyncPoint
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._tracer.format.vocabulary import Kind, Role

_READ_WITH: dict[str, Role] = {Role.WEIGHT: Role.BUFFER, Role.UPDATED_WEIGHT: Role.UPDATED_BUFFER}


def compare_buffers(
    comparison: DiffResult, sync_points: Sequence[tuple[SyncPoint, list[int]]]
) -> None:
    """Each moment comes with the ranks to compare. A buffer is judged when it first differs."""
    earlier: list[ReplicaReading] = []
    judged: set[str] = set()
    for point, numbers in sync_points:
        role = _READ_WITH.get(point.role)
        ours = point.by_rank[numbers[0]]
        readings = ours.event.readings_of(role, ours.reading.owner) if role else []
        if not role or not readings or ours.event.kind == Kind.EXIT:
            continue
        if not earlier:
            judged |= running_statistics(ours.rank, ours.reading.owner)
        if len(judged) >= sum(reading.count for reading in readings):
            return
        for theirs in (point.by_rank[number] for number in numbers[1:]):
            if theirs.event.rollups(role) == ours.event.rollups(role):
                continue
            a, b = _buffers(ours), _buffers(theirs)
            names = [n for n in a if n in b and n not in judged and a[n].hashes != b[n].hashes]
            judged.update(names)
            if shared := [n for n in names if _is_shared(n, (a[n], b[n]), earlier)]:
                tensors = compare_tensors(
                    *({n: w[n].pieces[0].tensor for n in shared} for w in (a, b))
                )
                events = {number: each.event for number, each in point.by_rank.items()}
                with comparison.against(RankEvent(theirs.rank, theirs.event), events):
                    comparison.add_tensors(ours.rank.number, ours.event, role, tensors)
        earlier.append(ours)


def _buffers(replica: ReplicaReading) -> dict[str, Whole]:
    rank, event, reading = replica
    return as_read(rank, event, _READ_WITH[reading.role], reading.owner)


def _is_shared(name: str, copies: tuple[Whole, Whole], earlier: Sequence[ReplicaReading]) -> bool:
    """It is a collective's result, has changed alike before, or is a constant but for one element.

    Counters, meters and caches are each rank's own, though they may agree for a while.
    """
    ours, theirs = copies
    if ours.shape != theirs.shape or ours.dtype not in BITS or math.prod(ours.shape) < 2:
        return False
    now = {copy.pieces[0].tensor.hash for copy in copies if copy.norm}
    received = [_received_before(copy) for copy in copies]
    if now & received[0] & received[1]:
        return True
    seen = [found for replica in earlier if (found := _buffers(replica).get(name))]
    values = {each.pieces[0].tensor.hash for each in seen if each.shape == ours.shape}
    is_struck = bool(values & now) and lone_change(ours, theirs) is not None
    return len(values) > 2 or is_struck


def _received_before(buffer: Whole) -> set[int]:
    rank, event, reading, _ = buffer.pieces[0]
    return {
        value
        for call in rank.steps[event.step].of_kind(Kind.COLLECTIVE)
        if call.subject in SAME_RESULT_FOR_ALL and call.seq < event.position(reading.role)
        for value in call.column(Role.RECEIVED, "hash").values()
    }
