"""The weights, gradients and hyperparameters of ranks that hold the same parameters."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import islice, pairwise

from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.diff.ranks.buffers import compare_buffers
from ranktrace._analyzer.diff.result import DiffResult, RankEvent
from ranktrace._analyzer.diff.sampling.selection import MAX_MEASURED_RANKS
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Role


def _others(values: Mapping[int, Hashable]) -> list[int]:
    """One rank for each value but the first rank's. The second rank, if all are equal."""
    holders = {value: number for number, value in reversed(list(values.items()))}
    a, b = islice(values, 2)
    return sorted(number for number in holders.values() if number != a)[:MAX_MEASURED_RANKS] or [b]


def compare_replicas(
    comparison: DiffResult, drift: ReplicaDrift, ranks: Mapping[int, Rank]
) -> None:
    counting, deliberate = {*drift.unexplained, *_overwritten(drift)}, set(drift.deliberate)
    holders = set(drift.replicas.ranks)
    members = [number for number in ranks if number in holders]
    parted, shared = [], []
    for point in drift.sync_points:
        if len(present := [number for number in members if number in point.by_rank]) < 2:
            continue
        a = present[0]
        candidates = _others({number: _value(point, number) for number in present})
        b, tensors = max(((b, point.between(a, b)) for b in candidates), key=lambda e: e[1].size)
        events = {number: replica.event for number, replica in point.by_rank.items()}
        if not tensors or point in counting:
            with comparison.against(RankEvent(ranks[b], events[b]), events):
                comparison.add_tensors(a, events[a], point.role, tensors)
        elif point in deliberate:
            parted.append(point.step)
        if point.role == Role.UPDATED_WEIGHT and point not in deliberate:
            _compare_hyperparameters(comparison, ranks, events, present)
        shared.append((point, present))
    if not parted:
        compare_buffers(comparison, shared)
    else:
        comparison.notes.append(
            f"{drift.replicas.model} differs at times from step {parted[0]}, and the program "
            "closes the gap with a collective, as local SGD does. That is not counted."
        )


def _value(point: SyncPoint, number: int) -> Hashable:
    """A roll-up covers all tensors of a reading, of which only some may be replicas."""
    if point.replicas.inferred is None:
        return point.by_rank[number].reading.rollup
    return tuple(tensor.hash for tensor in point.tensors(number).values())


def _overwritten(drift: ReplicaDrift) -> Iterator[SyncPoint]:
    """No averaging plans for weights that part between an update and the next forward pass."""
    deliberate = set(drift.deliberate)
    for earlier, point in pairwise(drift.sync_points):
        follows = (earlier.role, point.role) == (Role.UPDATED_WEIGHT, Role.WEIGHT)
        is_next = earlier.by_rank.keys() == point.by_rank.keys() and all(
            earlier.by_rank[number].event.step + 1 == replica.event.step
            for number, replica in point.by_rank.items()
        )
        if point in deliberate and follows and is_next and not earlier.difference:
            yield point


def _compare_hyperparameters(
    comparison: DiffResult, ranks: Mapping[int, Rank], calls: Mapping[int, Event], among: list[int]
) -> None:
    a, *others = among
    groups = {number: calls[number].details["groups"] for number in among}
    unequal = (
        b for b in others if groups[a] != groups[b] and hyperparameter_changes(groups[a], groups[b])
    )
    b = next(unequal, others[0])
    with comparison.against(RankEvent(ranks[b], calls[b]), calls):
        comparison.add_hyperparameters(a, calls[a], groups[a], groups[b])


def compare_holders_of_shards(comparison: DiffResult, run: Run, ranks: Mapping[int, Rank]) -> None:
    """The shards of one parameter differ, but are updated with the same hyperparameters."""
    updates: dict[Hashable, dict[int, Event]] = {}
    for rank in run.ranks.values():
        held: dict[str, frozenset[str]] = {}
        for call in (update.outermost_step for update in rank.updates if not update.skipped):
            if call.subject not in held:
                readings = [
                    each for each in call.readings_of(Role.UPDATED_WEIGHT) if not each.replicas
                ]
                tensors = (tensor for each in readings for tensor in each.tensors().values())
                held[call.subject] = frozenset(t.name for t in tensors if "whole_shape" in t.layout)
            if names := held[call.subject]:
                updates.setdefault((names, call.subject, call.step), {})[rank.number] = call
    for calls in updates.values():
        if len(among := [number for number in ranks if number in calls]) > 1:
            _compare_hyperparameters(comparison, ranks, calls, among)
