"""A closer look at the tensors of the first divergence."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ranktrace._analyzer.compare.unsharded import (
    RESOLUTION,
    Whole,
    WholeFingerprint,
    as_read,
    common_factor,
    gap,
)
from ranktrace._analyzer.diff.explain.elements import exact_figures
from ranktrace._analyzer.diff.result import DiffResult, Divergence
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import counted, some_of

_FEWEST_BUCKETS = 3

_Wholes = Mapping[str, Whole]


def look_closer(comparison: DiffResult, ranks: Mapping[int, Rank]) -> None:
    first = comparison.first
    if first is None or not first.tensors or first.kind == "rng":
        return
    ours, theirs = _tensors(first, ranks[first.rank])
    name = next(iter(first.tensors.tensors)) if first.kind == "collective" else first.name
    if first.kind == "gradient" and (odd := _apart_from_a_factor(comparison, first, ours, theirs)):
        name = odd
        named = replace(first, name=name, distance=first.tensors.tensors[name])
        comparison.divergences[comparison.divergences.index(first)] = named
    if name in ours and name in theirs:
        comparison.elements = exact_figures(ours[name], theirs[name])
        if not comparison.elements and (size := lone_change(ours[name], theirs[name])):
            how = f"by about {size:.2g}" if math.isfinite(size) else "and is not finite on one side"
            comparison.remarks.append(
                f"The sketches suggest that one element differs, {how}, as after a flipped bit."
            )


def lone_change(ours: Whole | WholeFingerprint, theirs: Whole | WholeFingerprint) -> float | None:
    """Its size, if one element differs: that goes into one bucket of a sketch, and no other."""
    if ours.shape != theirs.shape or np.count_nonzero(ours.sketch) < _FEWEST_BUCKETS:
        return None
    with np.errstate(invalid="ignore"):
        *_, second, largest = np.sort(np.abs(ours.sketch - theirs.sketch))
    if (lost := abs(ours.nonfinite - theirs.nonfinite)) > 1:
        return None
    # Extreme values are added up in another way, which rounds the other buckets differently.
    is_lone = second <= RESOLUTION * min(ours.norm, theirs.norm) and second < largest / 1000
    return (math.inf if lost else float(largest)) if is_lone else None


def _tensors(first: Divergence, rank: Rank) -> tuple[_Wholes, _Wholes]:
    if first.wholes or not first.other:
        return first.wholes or ({}, {})
    sides = ((rank, first.event), first.other)
    # Of several models that have this name, the one in which it differs.
    for a in first.event.readings_of(first.role):
        for b in first.other.event.readings_of(first.role):
            if rank.shared_name(a.owner) == first.other.rank.shared_name(b.owner):
                ours, theirs = (
                    as_read(*side, first.role, reading.owner)
                    for side, reading in zip(sides, (a, b), strict=True)
                )
                names = (n for n in first.tensors.tensors if n in ours) if first.tensors else ()
                if any(gap(ours[name], theirs.get(name)).is_certain for name in names):
                    return ours, theirs
    return {}, {}


def _apart_from_a_factor(
    comparison: DiffResult, first: Divergence, ours: _Wholes, theirs: _Wholes
) -> str | None:
    """Clipping spreads one wrong gradient over all, as a factor. Return the wrong one."""
    assert first.tensors is not None
    factor, tolerance = common_factor(ours, theirs), comparison.tolerance
    if factor is None or 2 * len(first.tensors.tensors) <= len(ours) or len(ours) < 2:
        return None
    gaps = {name: gap(ours[name], theirs.get(name), factor) for name in ours}
    if tolerance.is_exact:
        odd = [name for name, each in gaps.items() if not each.distance <= RESOLUTION]
    else:
        odd = tolerance.gradients_beyond(gaps, first.step)
    if 2 * len(odd) >= len(ours):
        return None
    if abs(factor - 1) > 25 * RESOLUTION:
        a, b = comparison.sides
        rest = f"Apart from {some_of(odd)}, the" if odd else "All"
        comparison.remarks.append(
            f"{rest} {counted(len(ours) - len(odd), 'gradient')} of {b} are {factor:.4g} times "
            f"those of {a}."
        )
    return next((name for name in odd if name in first.tensors.tensors), None)
