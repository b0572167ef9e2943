"""Sorts the sync points at which replicas differ into faults and deliberate differences.

Local SGD and Join let replicas differ for a while, and then make them equal with a collective. Any
other difference is unexplained, and the rules and `diff` report it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from ranktrace._analyzer.distributed.collectives import REDUCING
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.replicas.inference import ReplicaGroup
from ranktrace._analyzer.distributed.replicas.sync_points import (
    ReplicaReading,
    SyncPoint,
    sync_points,
)
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import between
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Role

# The operations that can make unequal weights equal again.
_EQUALISING = (*REDUCING, "broadcast", "all_gather")


@dataclass(frozen=True)
class ReplicaDrift:
    """The sync points of one replica group, each list in order of time."""

    replicas: ReplicaGroup
    sync_points: list[SyncPoint]
    unexplained: list[SyncPoint]  # the replicas differ, and should not
    deliberate: list[SyncPoint]  # they differ until the program averages or broadcasts again

    @property
    def latest_weights(self) -> SyncPoint | None:
        """The last unexplained difference of weights."""
        for point in reversed(self.unexplained):
            if point.is_of_weights:
                return point
        return None


@cached
def replica_drifts(run: Run) -> list[ReplicaDrift]:
    """Return the history of each replica group of a run."""
    return [_classify(replicas, points) for replicas, points in sync_points(run).items()]


def final_sync_points(run: Run) -> Iterator[SyncPoint]:
    """Yield all sync points, but for gradients that were read before the program reduced them."""
    for drift in replica_drifts(run):
        counted = {*drift.unexplained, *drift.deliberate}
        yield from (point for point in drift.sync_points if point in counted or not point.differs)


def _classify(replicas: ReplicaGroup, points: list[SyncPoint]) -> ReplicaDrift:
    unexplained: list[SyncPoint] = []
    deliberate: list[SyncPoint] = []
    gap: list[SyncPoint] = []  # the differences since the weights were last equal
    longest_closed_gap = -1  # in steps
    for point in points:
        if point.differs:
            if point.role != Role.GRADIENT or _were_meant_to_be_equal(point):
                gap.append(point)
        elif gap and point.is_of_weights:
            if _is_closed_by_collectives(gap, point):
                longest_closed_gap = max(longest_closed_gap, point.step - gap[0].step)
                deliberate += gap
            else:
                unexplained += gap
            gap = []

    if gap:
        # A run may end between two averagings.
        is_usual_length = gap[-1].step - gap[0].step <= longest_closed_gap
        if is_usual_length or _is_averaged_later(gap[-1]):
            deliberate += gap
        else:
            unexplained += gap
    return ReplicaDrift(replicas, points, unexplained, deliberate)


def _is_averaged_later(point: SyncPoint) -> bool:
    """Return whether a later collective sums these very weights.

    The trace has no later reading of them if the model is freed before the process ends.
    """
    if not point.is_of_weights:
        return False
    rank, event, _ = point.first
    summed_hashes: set[int] = set()
    for step in rank.steps[event.step :]:
        for call in step.of_kind(Kind.COLLECTIVE):
            if call.seq > event.seq and call.details.get("op") in ("sum", "avg"):
                summed_hashes.update(call.column(Role.SENT, "hash").values())
    weight_hashes = {tensor.hash for tensor in point.tensors(rank.number).values()}
    return bool(weight_hashes) and weight_hashes <= summed_hashes


def _were_meant_to_be_equal(gradients: SyncPoint) -> bool:
    """Return whether gradients that no optimizer read should be equal as backward left them.

    The program may reduce them itself afterwards, or not train with them at all.
    """
    rank, backward, reading = gradients.first
    later_backwards = between(rank.of_kind(Kind.BACKWARD), backward.seq)
    end = later_backwards[0].seq if later_backwards else rank.events[-1].seq
    if _collectives_can_hold(gradients, gradients.first, backward.last_seq, end, REDUCING):
        return False
    if backward.step < rank.step_count:
        return True

    # The backward pass comes after the last step.
    wrappers = {wrap.subject for wrap in wraps_of(rank, reading.owner)}
    forwards = [call for call in rank.of_kind(Kind.DDP_FORWARD) if call.subject in wrappers]
    in_tail = [call for call in forwards if call.step == backward.step and call.seq < backward.seq]
    if in_tail:
        return bool(in_tail[-1].details["sync"])
    # After training, a backward that bypasses the wrapper is analysis, such as a saliency map.
    return bool(wrappers) and not forwards and not rank.step_count


def _is_closed_by_collectives(gap: Sequence[SyncPoint], equal: SyncPoint) -> bool:
    """Return whether the program's own collectives made the replicas equal after a gap."""
    last = gap[-1]
    common_ranks = set(last.ranks).intersection(equal.ranks)
    if not common_ranks:
        return False
    number = min(common_ranks)
    replica = last.by_rank[number]
    start = replica.event.seq
    end = equal.by_rank[number].event.position(equal.role)
    if any(start < wrap.seq < end for wrap in replica.rank.of_kind(Kind.DDP_WRAP)):
        return False  # a new wrapper broadcasts, as after resuming from rank 0's checkpoint
    weights_differed = any(point.is_of_weights for point in gap)
    operations = _EQUALISING if weights_differed else REDUCING
    return _collectives_can_hold(last, replica, start, end, operations)


def _collectives_can_hold(
    point: SyncPoint, replica: ReplicaReading, start: int, end: int, operations: Sequence[str]
) -> bool:
    """Return whether a rank's own collectives have room for all tensors that differ at `point`.

    Only calls between the sequence numbers `start` and `end` count, in that step or the next.
    """
    rank, event, _ = replica
    tensors = point.tensors(rank.number)
    differing = [tensors[name] for name in point.difference.tensors if name in tensors]
    needed = sum(prod(tensor.layout["shape"]) for tensor in differing)
    carried = 0
    for step in rank.steps[event.step : event.step + 2]:
        for call in step.of_kind(Kind.COLLECTIVE):
            is_programs_own = not call.inside(Kind.BACKWARD, Kind.FORWARD)
            if is_programs_own and start < call.seq <= end and call.subject in operations:
                shares = len(rank.group_of(call)) if call.subject == "all_gather" else 1
                carried += shares * call.details.get("elements", 0)
    return carried >= max(needed, 1)
