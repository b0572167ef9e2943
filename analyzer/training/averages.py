"""Tells from fingerprints whether some weights can be a moving average of others."""

import math
from collections.abc import Sequence

import numpy as np

from ranktrace._analyzer.compare.sketches import sketch_of
from ranktrace._tracer.format.tensor import RecordedTensor

Tensors = Sequence[RecordedTensor]

# The spacing of each format's numbers, relative to their size.
_SPACING = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# An average moves in about its source's direction. Unrelated moves have a cosine near 0, which
# sketches blur by about 0.2.
_MIN_COSINE = 0.5


def spacing_of(tensor: RecordedTensor) -> float:
    """Return the relative spacing of a tensor's numbers; infinite if they are no floats."""
    return _SPACING.get(tensor.layout["dtype"], math.inf)


def sketch_distance(ours: Tensors, theirs: Tensors) -> float:
    """Return an estimate of the Euclidean distance between two sequences of tensors."""
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(sketch_of(ours) - sketch_of(theirs))) if ours else 0.0


def moved_alike(start: Tensors, ours: Tensors, theirs: Tensors) -> bool:
    """Return whether two sets of weights have left a common start in about the same direction."""
    if not start:
        return False
    with np.errstate(all="ignore"):
        our_move = sketch_of(ours) - sketch_of(start)
        their_move = sketch_of(theirs) - sketch_of(start)
        lengths = np.linalg.norm(our_move) * np.linalg.norm(their_move)
        return bool(our_move @ their_move > _MIN_COSINE * lengths)


def share_followed(start: Tensors, copy: Tensors, source: Tensors) -> float:
    """Return how much of its source's way a copy has gone, from 0 to 1."""
    way = sketch_distance(start, source)
    return min(sketch_distance(start, copy) / way, 1.0) if way > 0 else 0.0


def survives_rounding(copy: RecordedTensor, source: RecordedTensor, share: float) -> bool:
    """Return whether this share of the way to its source would change a copy's largest element."""
    elements = max(math.prod(copy.layout["shape"]), 1)
    typical_move = share * sketch_distance([copy], [source]) / math.sqrt(elements)
    return typical_move > spacing_of(copy) * float(copy.fingerprint["max_abs"])
