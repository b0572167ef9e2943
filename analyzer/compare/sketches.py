"""Arithmetic on sketches, which are linear in the tensors that they stand for."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.reading.reader import RecordedTensor

Sketch = np.ndarray

HALF_PRECISION = ("float16", "bfloat16")
# How far honest rounding may take a sum, relative to the sizes of its terms.
_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


class SketchFit(NamedTuple):
    factor: float
    residual: float  # what the factor leaves unexplained, relative to the result


def sketch_of(tensors: Iterable[RecordedTensor]) -> Sketch:
    """Of several tensors laid end to end."""
    return np.concatenate([tensor.fingerprint["sketch"] for tensor in tensors]).astype(np.float64)


def fit_factor(result: Sketch, source: Sketch) -> SketchFit | None:
    """`result` as a multiple of `source`; None if either is zero or not finite."""
    sizes = float(np.linalg.norm(result)), float(np.linalg.norm(source))
    if not all(0 < size < np.inf for size in sizes):
        return None
    factor = float(result @ source) / sizes[1] ** 2
    return SketchFit(factor, float(np.linalg.norm(result - factor * source)) / sizes[0])


def sum_tolerance(tensors: Iterable[RecordedTensor]) -> float | None:
    """None for what cannot be audited: integers, which may wrap, and non-finite values."""
    return sum_tolerance_of_dtypes(
        tensor.layout["dtype"] if tensor.is_finite else "" for tensor in tensors
    )


def sum_tolerance_of_dtypes(dtypes: Iterable[str]) -> float | None:
    tolerances = [_TOLERANCES.get(dtype, 0) for dtype in dtypes]
    return max(tolerances) if tolerances and all(tolerances) else None


def root_mean_square(tensor: RecordedTensor) -> float:
    return tensor.norm / math.sqrt(max(math.prod(tensor.layout["shape"]), 1))
