"""Arithmetic on sketches, for the rules that check a sum or look for a wrong factor.

A sketch is a random projection of a tensor. It is linear, so the sketch of a sum is the sum of the
sketches, and that of a scaled tensor is the scaled sketch.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.tolerance import SUM_ROUNDING
from ranktrace._tracer.format.tensor import RecordedTensor

Sketch = np.ndarray

HALF_PRECISION = ("float16", "bfloat16")


class SketchFit(NamedTuple):
    """The least-squares fit of one sketch as a multiple of another."""

    factor: float
    residual: float  # what the factor leaves unexplained, relative to the result


def sketch_of(tensors: Iterable[RecordedTensor]) -> Sketch:
    """Return the sketch of several tensors laid end to end."""
    return np.concatenate([tensor.fingerprint["sketch"] for tensor in tensors]).astype(np.float64)


def fit_factor(result: Sketch, source: Sketch) -> SketchFit | None:
    """Fit `result` as a multiple of `source`. Return None if either is zero or not finite."""
    result_norm = float(np.linalg.norm(result))
    source_norm = float(np.linalg.norm(source))
    if not (0 < result_norm < math.inf and 0 < source_norm < math.inf):
        return None
    factor = float(result @ source) / source_norm**2
    return SketchFit(factor, float(np.linalg.norm(result - factor * source)) / result_norm)


def sum_tolerance(tensors: Iterable[RecordedTensor]) -> float | None:
    """Return how far rounding may take the sum of these tensors, relative to their sizes.

    Return None if it cannot be checked: integers may wrap, and sketches omit non-finite values.
    """
    dtypes = []
    for tensor in tensors:
        if not tensor.is_finite:
            return None
        dtypes.append(tensor.layout["dtype"])
    return sum_tolerance_of_dtypes(dtypes)


def sum_tolerance_of_dtypes(dtypes: Iterable[str]) -> float | None:
    """Return the rounding of a sum in the coarsest of these dtypes, or None if one is no float."""
    distinct = set(dtypes)
    if not distinct or not distinct <= SUM_ROUNDING.keys():
        return None
    return max(SUM_ROUNDING[dtype] for dtype in distinct)


def root_mean_square(tensor: RecordedTensor) -> float:
    """Return the typical size of one element of a tensor."""
    elements = math.prod(tensor.layout["shape"])
    return tensor.norm / math.sqrt(max(elements, 1))
