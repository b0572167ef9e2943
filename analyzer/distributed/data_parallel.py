"""Finds the ranks that average their gradients, and the steps that they take together.

Such ranks should get different data, and use the same hyperparameters. The rules that check this
start from `data_parallel_groups` and `steps_that_differ`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.distributed.collectives import (
    MAX_METRIC_ELEMENTS,
    REDUCING,
    carries_tensors,
)
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.index.collectives import POINT_TO_POINT
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, by_segment
from ranktrace._tracer.format.vocabulary import Kind, Role

# A program sets up its groups at the start, so a few steps show them all.
_STEPS_TO_FIND_GROUPS = 8
# Bounds what is kept for a run of very many folds or trials.
_MAX_SEGMENTS = 16

_Shape = tuple[int, ...]
_Members = tuple[int, ...]


class _SharedCalls(NamedTuple):
    """A rank's calls that tie its steps to those of other ranks."""

    channels: list[tuple[str, bool]]  # a group's label, and whether the calls are sends or receives
    rows: np.ndarray  # for each call: its index in `channels`, its count within that, and its step


def opening_steps(rank: Rank, count: int) -> list[Step]:
    """Return the first steps of each segment, since each fold or trial has replicas of its own."""
    opening = []
    for steps in by_segment(rank.steps)[:_MAX_SEGMENTS]:
        opening += steps[:count]
    return opening


def minority_ranks(values: Mapping[int, Hashable]) -> list[int]:
    """Return the ranks whose value differs from the majority's; none if there is no majority."""
    commonest, count = Counter(values.values()).most_common(1)[0]
    if count <= len(values) / 2:
        return []
    return [rank for rank, value in values.items() if value != commonest]


@cached
def data_parallel_groups(run: Run) -> list[list[Rank]]:
    """Return each set of two or more recorded ranks that average their gradients."""
    if len(run.ranks) < 2:
        return []
    groups: set[_Members] = set()
    for rank in run.ranks.values():
        groups |= _averaging_groups(rank)

    # With hybrid sharding a rank averages over two groups, which together make one.
    merged: list[set[int]] = []
    for group in sorted(groups):
        overlapping = [members for members in merged if not members.isdisjoint(group)]
        merged = [members for members in merged if members not in overlapping]
        merged.append(set(group).union(*overlapping))

    found = []
    for members in merged:
        ranks = [run.ranks[number] for number in sorted(members) if number in run.ranks]
        if len(ranks) > 1:
            found.append(ranks)
    return found


@cross_rank_summary
def _averaging_groups(rank: Rank) -> set[_Members]:
    # Megatron's experts are averaged over other groups, so no one group reduces all gradients.
    groups = {tuple(each.details["data"]) for each in rank.of_kind(Kind.PARALLEL_GROUPS)}
    for step in rank.steps[:_STEPS_TO_FIND_GROUPS]:
        groups |= _averaging_groups_in(rank, step)
    return groups


def _averaging_groups_in(rank: Rank, step: Step) -> set[_Members]:
    """Return the groups over which a step reduces all gradients: in flat buffers, or one by one."""
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards:
        return set()
    gradients = backwards[-1].tensors(Role.GRADIENT) or backwards[-1].tensors(Role.LOCAL_GRADIENT)
    gradient_shapes = Counter(tuple(tensor.layout["shape"]) for tensor in gradients.values())

    flat_elements: Counter[_Members] = Counter()
    reduced_shapes: dict[_Members, Counter[_Shape]] = defaultdict(Counter)
    groups: set[_Members] = set()
    for call in step.of_kind(Kind.COLLECTIVE):
        if (
            call.subject not in REDUCING
            or call.seq <= backwards[0].seq
            or call.inside(Kind.FORWARD)
        ):
            continue
        group = rank.group_of(call)
        groups.add(group)
        shape = tuple(call.details.get("shape", ()))
        elements = call.details.get("elements", 0)
        if len(shape) == 1 or elements > prod(shape):
            flat_elements[group] += elements
        else:
            reduced_shapes[group][shape] += 1

    needed = max(_element_count(gradient_shapes), MAX_METRIC_ELEMENTS)
    # Under DDP any reduction counts, since a communication hook may compress what it sends.
    averaging = groups & {tuple(wrap.details["ranks"]) for wrap in rank.of_kind(Kind.DDP_WRAP)}
    for group in groups:
        if flat_elements[group] + _element_count(reduced_shapes[group] & gradient_shapes) >= needed:
            averaging.add(group)
    return averaging


def _element_count(shapes: Counter[_Shape]) -> int:
    return sum(count * prod(shape) for shape, count in shapes.items())


def steps_that_differ(run: Run, values: Callable[[Rank], np.ndarray]) -> Iterator[dict[int, Step]]:
    """Yield, by rank, the steps that ranks take together and in which their values differ.

    `values` gives an array with an entry for each step of a rank. Only the yielded steps are read.
    """
    values_by_rank = {number: values(rank) for number, rank in run.ranks.items()}
    for steps in _shared_steps(run):
        if len({values_by_rank[rank].item(step) for rank, step in steps.items()}) > 1:
            yield {rank: run.ranks[rank].steps[step] for rank, step in steps.items()}


@cached
def _shared_steps(run: Run) -> list[dict[int, int]]:
    """Return the numbers, by rank, of the steps that share a backward pass, in order of time.

    Under Join the ranks' numbers differ.
    """
    steps_by_call: dict[object, dict[int, int]] = defaultdict(dict)
    for rank in run.ranks.values():
        channels, rows = _shared_calls(rank)
        for channel, count, step in rows.tolist():
            steps_by_call[channels[channel], count][rank.number] = step
    # A step has several such calls, and is listed once.
    distinct = {}
    for steps in steps_by_call.values():
        if len(steps) > 1:
            distinct[(*steps, *steps.values())] = steps
    return sorted(distinct.values(), key=lambda steps: min(steps.values()))


@cross_rank_summary
def _shared_calls(rank: Rank) -> _SharedCalls:
    """Return a rank's reductions of gradients, and a pipeline's sends and receives."""
    channels: dict[tuple[str, bool], int] = {}
    counts: Counter[str] = Counter()  # of collectives so far, by group
    rows = []
    for step in rank.steps:
        backwards = step.of_kind(Kind.BACKWARD)
        for call in step.of_kind(Kind.COLLECTIVE):
            label = call.details["group"]
            is_pipeline = call.subject in POINT_TO_POINT
            if not is_pipeline:
                counts[label] += 1
            if not backwards or not carries_tensors(call):
                continue
            is_reduction = call.subject in ("all_reduce", "reduce_scatter")
            if is_pipeline or (is_reduction and call.seq > backwards[0].seq):
                channel = channels.setdefault((label, is_pipeline), len(channels))
                # Stages make different numbers of calls, so they are matched by step.
                count = step.number if is_pipeline else counts[label]
                rows.append((channel, count, step.number))
    return _SharedCalls(list(channels), np.array(rows, "i4"))
