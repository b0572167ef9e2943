"""Where replicas differ although they should not, and how far that goes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from ranktrace._analyzer.distributed.collectives import REDUCING
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.replicas.sync_points import (
    ReplicaGroup,
    SyncPoint,
    sync_points,
)
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import between
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Role

_EQUALISING = (*REDUCING, "broadcast", "all_gather")


@dataclass(frozen=True)
class ReplicaDrift:
    """The history of one set of replicas."""

    replicas: ReplicaGroup
    sync_points: list[SyncPoint]  # all, in order
    unexplained: list[SyncPoint]  # those that differ and should not
    deliberate: list[SyncPoint]  # those that differ until the program averages or broadcasts again

    @property
    def latest_weights(self) -> SyncPoint | None:
        return next((m for m in reversed(self.unexplained) if m.is_of_weights), None)


@cached
def replica_drifts(run: Run) -> list[ReplicaDrift]:
    return [_drift(replicas, history) for replicas, history in sync_points(run).items()]


def _drift(replicas: ReplicaGroup, history: list[SyncPoint]) -> ReplicaDrift:
    """Local SGD and Join let replicas part, and then close the gap with a collective."""
    unexplained: list[SyncPoint] = []
    deliberate: list[SyncPoint] = []
    gap: list[SyncPoint] = []
    longest_closed = -1
    for point in history:
        if point.differs:
            if point.role != Role.GRADIENT or _was_meant_to_be_final(point):
                gap.append(point)
        elif gap and point.is_of_weights:
            if _closed_by_collectives(gap, point):
                longest_closed = max(longest_closed, point.step - gap[0].step)
                deliberate += gap
            else:
                unexplained += gap
            gap = []
    # A run may end between two averagings.
    is_pending = gap and (gap[-1].step - gap[0].step <= longest_closed or _is_averaged(gap[-1]))
    (deliberate if is_pending else unexplained).extend(gap)
    return ReplicaDrift(replicas, history, unexplained, deliberate)


def _is_averaged(last: SyncPoint) -> bool:
    """Whether these very weights are summed later, in a model that is freed before it shows."""
    rank, event, _ = last.first
    sent = {
        value
        for step in rank.steps[event.step :]
        for call in step.of_kind(Kind.COLLECTIVE)
        if call.seq > event.seq and call.details.get("op") in ("sum", "avg")
        for value in call.column(Role.SENT, "hash").values()
    }
    weights = {tensor.hash for tensor in last.tensors(rank.number).values()}
    return last.is_of_weights and bool(weights) and weights <= sent


def _was_meant_to_be_final(gradients: SyncPoint) -> bool:
    """For gradients that no optimizer read: the program may reduce them itself, or not care."""
    rank, backward, reading = gradients.first
    following = between(rank.of_kind(Kind.BACKWARD), backward.seq)
    end = following[0].seq if following else rank.events[-1].seq
    if _carries(gradients, backward.last_seq, end, REDUCING):
        return False
    if backward.step < rank.step_count:
        return True
    wrappers = {wrap.subject for wrap in wraps_of(rank, reading.owner)}
    forwards = [event for event in rank.of_kind(Kind.DDP_FORWARD) if event.subject in wrappers]
    if in_tail := [e for e in forwards if e.step == backward.step and e.seq < backward.seq]:
        return bool(in_tail[-1].details["sync"])
    # After training, a backward past the wrapper is analysis, such as a saliency map.
    return bool(wrappers) and not forwards and not rank.step_count


def _closed_by_collectives(gap: Sequence[SyncPoint], equal: SyncPoint) -> bool:
    last = gap[-1]
    number = next((number for number in last.by_rank if number in equal.by_rank), None)
    if number is None:
        return False
    rank, start, _ = last.by_rank[number]
    end = equal.by_rank[number].event.position(equal.role)
    if any(start.seq < wrap.seq < end for wrap in rank.of_kind(Kind.DDP_WRAP)):
        return False  # a new wrapper broadcasts, as after resuming from rank 0's checkpoint
    parted = any(point.is_of_weights for point in gap)
    return _carries(last, start.seq, end, _EQUALISING if parted else REDUCING, number)


def _carries(
    point: SyncPoint, start: int, end: int, operations: Sequence[str], number: int | None = None
) -> bool:
    """Whether the program's own collectives in a stretch could have held all that differs."""
    rank, event, _ = point.first if number is None else point.by_rank[number]
    tensors = point.tensors(rank.number)
    needed = sum(prod(tensors[n].layout["shape"]) for n in point.difference.tensors if n in tensors)
    carried = 0
    for step in rank.steps[event.step : event.step + 2]:
        for call in step.of_kind(Kind.COLLECTIVE):
            is_own = not call.inside(Kind.BACKWARD, Kind.FORWARD)
            if is_own and start < call.seq <= end and call.subject in operations:
                shares = len(rank.group_of(call)) if call.subject == "all_gather" else 1
                carried += shares * call.details.get("elements", 0)
    return carried >= max(needed, 1)


def final_sync_points(run: Run) -> Iterator[SyncPoint]:
    """Leaves out gradients that were read before the program itself reduced them."""
    for drift in replica_drifts(run):
        final = {*drift.unexplained, *drift.deliberate}
        yield from (m for m in drift.sync_points if m in final or not m.differs)
