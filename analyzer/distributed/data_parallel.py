"""The ranks that average their gradients, and so should be given different data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from math import prod

import numpy as np

from ranktrace._analyzer.distributed.collectives import (
    MAX_METRIC_ELEMENTS,
    POINT_TO_POINT,
    REDUCING,
    carries_tensors,
)
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, by_segment
from ranktrace._tracer.format.vocabulary import Kind, Role

_STEPS_LOOKED_AT = 8
_SEGMENTS_LOOKED_AT = 16


def opening_steps(rank: Rank, count: int) -> list[Step]:
    """The first steps of each segment, since each fold or trial sets up its replicas anew."""
    segments = by_segment(rank.steps)[:_SEGMENTS_LOOKED_AT]
    return [step for steps in segments for step in steps[:count]]


@cached
def data_parallel_groups(run: Run) -> list[list[Rank]]:
    ranks = run.ranks.values() if len(run.ranks) > 1 else ()
    groups = {group for rank in ranks for group in _averaging_groups(rank)}
    # With hybrid sharding a rank averages over two groups, which together make one.
    joined: list[set[int]] = []
    for group in sorted(groups):
        touching = [each for each in joined if not each.isdisjoint(group)]
        joined = [each for each in joined if each not in touching] + [set(group).union(*touching)]
    present = ([run.ranks[n] for n in sorted(each) if n in run.ranks] for each in joined)
    return [ranks for ranks in present if len(ranks) > 1]


@cross_rank_summary
def _averaging_groups(rank: Rank) -> set[tuple[int, ...]]:
    return {group for step in rank.steps[:_STEPS_LOOKED_AT] for group in _averaging_in(rank, step)}


def _averaging_in(rank: Rank, step: Step) -> set[tuple[int, ...]]:
    """The groups over which all gradients are reduced: in flat buffers, or one by one."""
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards:
        return set()
    last = backwards[-1]
    tensors = last.tensors(Role.GRADIENT) or last.tensors(Role.LOCAL_GRADIENT)
    held = Counter(tuple(tensor.layout["shape"]) for tensor in tensors.values())
    flat: Counter[tuple[int, ...]] = Counter()
    shaped: dict[tuple[int, ...], Counter[tuple[int, ...]]] = defaultdict(Counter)
    for call in step.of_kind(Kind.COLLECTIVE):
        if (
            call.subject in REDUCING
            and call.seq > backwards[0].seq
            and not call.inside(Kind.FORWARD)
        ):
            group, shape = rank.group_of(call), tuple(call.details.get("shape", ()))
            elements = call.details.get("elements", 0)
            is_flat = len(shape) == 1 or elements > prod(shape)
            flat[group] += elements * is_flat
            shaped[group][shape] += not is_flat
    needed = max(_elements(held), MAX_METRIC_ELEMENTS)
    groups = {group for group in flat if flat[group] + _elements(shaped[group] & held) >= needed}
    # A communication hook may compress what it sends.
    wraps = {tuple(wrap.details["ranks"]) for wrap in rank.of_kind(Kind.DDP_WRAP)}
    return groups | (wraps & flat.keys())


def _elements(shapes: Counter[tuple[int, ...]]) -> int:
    return sum(count * prod(shape) for shape, count in shapes.items())


def minority_ranks(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that disagree with most of the others; empty if there is no majority."""
    common, count = Counter(values.values()).most_common(1)[0]
    return [r for r, value in values.items() if value != common] if 2 * count > len(values) else []


@cached
def _shared_steps(run: Run) -> list[dict[int, int]]:
    """The steps that share a backward, by rank and in order. Under Join their numbers differ."""
    sharing: dict[object, dict[int, int]] = defaultdict(dict)
    for rank in run.ranks.values():
        groups, rows = _exchanges(rank)
        for group, count, step in rows.tolist():
            sharing[groups[group], count][rank.number] = step
    distinct = {(*steps, *steps.values()): steps for steps in sharing.values() if len(steps) > 1}
    return sorted(distinct.values(), key=lambda steps: min(steps.values()))


def steps_that_differ(run: Run, marks: Callable[[Rank], np.ndarray]) -> Iterator[dict[int, Step]]:
    """The shared steps whose marks are not all equal. `marks` has one for each step of a rank."""
    known = {number: marks(rank) for number, rank in run.ranks.items()}
    for steps in _shared_steps(run):
        if len({known[rank].item(step) for rank, step in steps.items()}) > 1:
            yield {rank: run.ranks[rank].steps[step] for rank, step in steps.items()}


@cross_rank_summary
def _exchanges(rank: Rank) -> tuple[list[tuple[str, bool]], np.ndarray]:
    """Groups, and a row for each call that is part of a backward: its group, count and step."""
    groups: dict[tuple[str, bool], int] = {}
    seen: Counter[str] = Counter()
    rows = []
    for step in rank.steps:
        backwards = step.of_kind(Kind.BACKWARD)
        for call in step.of_kind(Kind.COLLECTIVE):
            label, is_pipeline = call.details["group"], call.subject in POINT_TO_POINT
            seen[label] += not is_pipeline
            if not backwards or not carries_tensors(call):
                continue
            reduces = call.seq > backwards[0].seq and call.subject in (
                "all_reduce",
                "reduce_scatter",
            )
            if is_pipeline or reduces:
                group = groups.setdefault((label, is_pipeline), len(groups))
                rows.append((group, step.number if is_pipeline else seen[label], step.number))
    return list(groups), np.array(rows, "i4")
