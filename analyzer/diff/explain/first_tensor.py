"""Takes a closer look at the tensors of the first divergence.

It finds the one gradient that is wrong when all the others are only scaled, gives exact figures if
the values were kept, and otherwise says whether the sketches look like a flipped bit.
"""

import math
from dataclasses import replace
from itertools import product
from statistics import median
from typing import NamedTuple

from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.compare.tolerance import SKETCH_RESOLUTION
from ranktrace._analyzer.compare.unsharded import (
    UnshardedByName,
    local_tensors,
    single_element_change,
    tensor_gap,
)
from ranktrace._analyzer.diff.explain.elements import compare_elements
from ranktrace._analyzer.diff.result import DivergenceExplanation
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import counted, some_of

# A factor that is nearer to 1 than this would be printed as 1.
_SMALLEST_MENTIONED_FACTOR = 25 * SKETCH_RESOLUTION


class _CommonFactor(NamedTuple):
    factor: float  # most of their gradients are this many times ours
    exceptions: list[str]


def inspect_first_tensor(
    first: Divergence, rank: Rank, tolerance: DiffTolerance, sides: tuple[str, str]
) -> DivergenceExplanation:
    """Begin the explanation of the first divergence. `rank` is the one that it is on."""
    if not first.tensors or first.kind == "rng":
        return DivergenceExplanation(first)
    distances = first.tensors.tensors
    ours, theirs = first.unsharded or _tensors_as_read(first, rank)
    remarks = []

    # Clipping spreads one wrong gradient over all the others, as a factor. Name the wrong one.
    most_differ = len(ours) >= 2 and len(distances) > len(ours) / 2
    if first.kind == "gradient" and most_differ:
        common = _common_factor(ours, theirs, tolerance, first.step)
        if common and abs(common.factor - 1) > _SMALLEST_MENTIONED_FACTOR:
            remarks.append(_describe_factor(common, len(ours), sides))
        wrong = [name for name in common.exceptions if name in distances] if common else []
        if wrong:
            first = replace(first, name=wrong[0], distance=distances[wrong[0]])

    name = tensor_name(first)
    if name not in ours or name not in theirs:
        return DivergenceExplanation(first, remarks=remarks)
    elements = compare_elements(ours[name], theirs[name])
    if elements is None and (size := single_element_change(ours[name], theirs[name])):
        how = f"by about {size:.2g}" if math.isfinite(size) else "and is not finite on one side"
        remarks.append(
            f"The sketches suggest that one element differs, {how}, as after a flipped bit."
        )
    return DivergenceExplanation(first, elements, remarks)


def tensor_name(divergence: Divergence) -> str:
    """Return the name of the differing tensor. A collective's divergence is named after the op."""
    if divergence.kind == "collective" and divergence.tensors:
        return next(iter(divergence.tensors.tensors))
    return divergence.name


def _tensors_as_read(first: Divergence, rank: Rank) -> tuple[UnshardedByName, UnshardedByName]:
    """Return both sides' tensors. Several models may have the name, so take one that differs."""
    if not first.other or not first.tensors:
        return {}, {}
    their_rank, their_call = first.other
    for a, b in product(first.event.readings_of(first.role), their_call.readings_of(first.role)):
        if rank.shared_name(a.owner) != their_rank.shared_name(b.owner):
            continue
        ours = local_tensors(rank, first.event, first.role, a.owner)
        theirs = local_tensors(their_rank, their_call, first.role, b.owner)
        names = [name for name in first.tensors.tensors if name in ours]
        if any(tensor_gap(ours[name], theirs.get(name)).bits_differ for name in names):
            return ours, theirs
    return {}, {}


def _common_factor(
    ours: UnshardedByName, theirs: UnshardedByName, tolerance: DiffTolerance, step: int
) -> _CommonFactor | None:
    """Return the factor by which more than half of their gradients are ours, if there is one."""
    ratios = []
    for name, gradient in ours.items():
        if name in theirs and gradient.norm and theirs[name].norm:
            ratios.append(theirs[name].norm / gradient.norm)
    if not ratios:
        return None
    factor = median(ratios)
    gaps = {name: tensor_gap(ours[name], theirs.get(name), factor) for name in ours}
    if tolerance.is_exact:  # hashes cannot tell after a factor
        exceptions = [name for name, gap in gaps.items() if not gap.distance <= SKETCH_RESOLUTION]
    else:
        exceptions = tolerance.gradients_beyond(gaps, step)
    return _CommonFactor(factor, exceptions) if len(exceptions) < len(ours) / 2 else None


def _describe_factor(common: _CommonFactor, total: int, sides: tuple[str, str]) -> str:
    which = f"Apart from {some_of(common.exceptions)}, the" if common.exceptions else "All"
    gradients = counted(total - len(common.exceptions), "gradient")
    return f"{which} {gradients} of {sides[1]} are {common.factor:.4g} times those of {sides[0]}."
