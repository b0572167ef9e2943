"""Compares the weights, gradients and hyperparameters of ranks that hold the same parameters."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import pairwise

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.divergence import (
    ComparisonNote,
    ComparisonSite,
    Observation,
    RankEvent,
)
from ranktrace._analyzer.compare.hyperparameters import BETWEEN_RANKS, hyperparameter_changes
from ranktrace._analyzer.diff.ranks.buffers import SharedSyncPoint, compare_buffers
from ranktrace._analyzer.diff.sampling.selection import MAX_MEASURED_RANKS
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.events import Event, OptimizerStepEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Role


def compare_replicas(drift: ReplicaDrift, ranks: Mapping[int, Rank]) -> Iterator[Observation]:
    """Compare one group of replicas, as far as it is among `ranks`, wherever it must agree."""
    faulty = {*drift.unexplained, *_overwritten_between_steps(drift)}
    deliberate = set(drift.deliberate)
    holders = set(drift.replicas.ranks)
    members = [number for number in ranks if number in holders]
    deliberate_steps = []
    shared = []
    for point in drift.sync_points:
        present = [number for number in members if number in point.by_rank]
        if len(present) < 2:
            continue
        shared.append(SharedSyncPoint(point, present))
        calls = {number: replica.event for number, replica in point.by_rank.items()}
        lowest = present[0]
        furthest, differences = _furthest_from_lowest(point, present)
        if not differences or point in faulty:
            other = RankEvent(ranks[furthest], calls[furthest])
            site = ComparisonSite(lowest, calls[lowest], other, calls, drift.replicas)
            yield from site.observe_tensors(point.role, differences)
        elif point in deliberate:
            deliberate_steps.append(point.step)
        if point.role == Role.UPDATED_WEIGHT and point not in deliberate:
            yield from _compare_hyperparameters(ranks, calls, present, drift.replicas)

    if deliberate_steps:
        yield ComparisonNote(
            f"{drift.replicas.model} differs at times from step {deliberate_steps[0]}, and the "
            "program closes the gap with a collective, as local SGD does. That is not counted."
        )
    else:
        yield from compare_buffers(shared)


def _furthest_from_lowest(point: SyncPoint, present: list[int]) -> tuple[int, TensorDifferences]:
    """Return the rank that is furthest from the lowest one, and how it differs.

    Only one rank is measured for each distinct value, and only the first few of those.
    """
    lowest_with_value: dict[Hashable, int] = {}
    for number in present:
        lowest_with_value.setdefault(_value_of(point, number), number)
    lowest, *differing = lowest_with_value.values()
    candidates = sorted(differing)[:MAX_MEASURED_RANKS] or [present[1]]
    differences = {number: point.between(lowest, number) for number in candidates}
    furthest = max(candidates, key=lambda number: differences[number].size)
    return furthest, differences[furthest]


def _value_of(point: SyncPoint, number: int) -> Hashable:
    if point.replicas.inferred is None:
        return point.by_rank[number].reading.rollup
    # The roll-up hash covers all tensors of the reading, of which only some are replicas.
    return tuple(tensor.hash for tensor in point.tensors(number).values())


def _overwritten_between_steps(drift: ReplicaDrift) -> Iterator[SyncPoint]:
    """Yield the points at which weights part between an update and the next forward pass.

    They count even if a collective closes the gap later, since no averaging scheme plans for that.
    """
    deliberate = set(drift.deliberate)
    for earlier, point in pairwise(drift.sync_points):
        follows_update = earlier.role == Role.UPDATED_WEIGHT and point.role == Role.WEIGHT
        if point not in deliberate or not follows_update:
            continue
        next_steps = {number: each.event.step + 1 for number, each in earlier.by_rank.items()}
        steps = {number: each.event.step for number, each in point.by_rank.items()}
        if steps == next_steps and not earlier.difference:
            yield point


def compare_holders_of_shards(run: Run, ranks: Mapping[int, Rank]) -> Iterator[Observation]:
    """Compare the hyperparameters with which ranks update their shards of the same parameters."""
    calls_by_update: dict[Hashable, dict[int, Event]] = {}
    for rank in run.ranks.values():
        shards_by_optimizer: dict[str, frozenset[str]] = {}
        for update in rank.updates:
            if update.skipped:
                continue
            call = update.outermost_step
            if call.subject not in shards_by_optimizer:
                shards_by_optimizer[call.subject] = _names_of_unreplicated_shards(call)
            if names := shards_by_optimizer[call.subject]:
                calls_by_update.setdefault((names, call.subject, call.step), {})[rank.number] = call
    for calls in calls_by_update.values():
        present = [number for number in ranks if number in calls]
        if len(present) > 1:
            yield from _compare_hyperparameters(ranks, calls, present, unit=None)


def _names_of_unreplicated_shards(update: Event) -> frozenset[str]:
    names: set[str] = set()
    for reading in update.readings_of(Role.UPDATED_WEIGHT):
        if not reading.replicas:
            tensors = reading.tensors().values()
            names.update(tensor.name for tensor in tensors if "whole_shape" in tensor.layout)
    return frozenset(names)


def _compare_hyperparameters(
    ranks: Mapping[int, Rank],
    updates: Mapping[int, OptimizerStepEvent],
    present: list[int],
    unit: Hashable,
) -> Iterator[Observation]:
    """Compare the lowest rank's update with the first that has other hyperparameters, if any."""
    lowest, *others = present
    ours = updates[lowest].details["groups"]
    chosen = others[0]
    for number in others:
        theirs = updates[number].details["groups"]
        if ours != theirs and hyperparameter_changes(ours, theirs, BETWEEN_RANKS):
            chosen = number
            break
    other = RankEvent(ranks[chosen], updates[chosen])
    site = ComparisonSite(lowest, updates[lowest], other, updates, unit)
    yield from site.observe_hyperparameters(ours, updates[chosen].details["groups"], BETWEEN_RANKS)
