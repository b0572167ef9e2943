"""The stored form of a tensor's fingerprint, and the distance between two fingerprints.

tracer/fingerprint computes them, and docs/fingerprints.md defines them.
"""

import math

import numpy as np
from numpy.typing import NDArray

SKETCH_BUCKETS = 32

FINGERPRINT = np.dtype(
    [
        ("hash", "<u8"),  # of the bytes, in logical element order
        ("norm", "<f8"),  # Euclidean, over the finite elements
        ("max_abs", "<f8"),  # over the finite elements
        ("nonfinite", "<u8"),  # how many elements are NaN or infinite
        ("sketch", "<f4", (SKETCH_BUCKETS,)),  # linear in the finite elements
    ]
)

# Below this norm a sketch has lost its digits to float32's range.
_SMALLEST_SKETCHED_NORM = float(np.finfo(np.float32).tiny)
# The recorder reads packed fingerprints as 64-bit words, since NumPy would take longer to start
# than that takes to finish.
_WORDS_PER_FINGERPRINT = FINGERPRINT.itemsize // 8
_NONFINITE_WORD = 3


def hashes_in(rows: bytes) -> memoryview:
    """Return the hash of each fingerprint in `rows`, which holds them end to end."""
    return memoryview(rows).cast("Q")[::_WORDS_PER_FINGERPRINT]


def has_nonfinite(rows: bytes) -> bool:
    """Return whether any fingerprint in `rows` counts a NaN or an infinity."""
    return any(memoryview(rows).cast("Q")[_NONFINITE_WORD::_WORDS_PER_FINGERPRINT])


def distance(a: np.void | NDArray[np.void], b: np.void | NDArray[np.void]) -> float:
    """Estimate the norm of the difference between two tensors, over the larger of their norms.

    Two arrays of rows are compared as two long vectors. The result is 0.0 when all hashes are
    equal, and NaN when rows that differ hold non-finite values or have no usable sketch.
    """
    a_rows = np.atleast_1d(a)
    b_rows = np.atleast_1d(b)
    if a_rows.shape != b_rows.shape:
        raise ValueError(f"cannot compare {a_rows.size} fingerprints with {b_rows.size}")
    differs = a_rows["hash"] != b_rows["hash"]
    if not differs.any():
        return 0.0
    # Stacking them as records would compare the dtypes field by field, which takes longest.
    both = a_rows[differs].tobytes() + b_rows[differs].tobytes()
    differing = np.frombuffer(both, a_rows.dtype).reshape(2, -1)
    sketches = differing["sketch"].astype(np.float64)
    if differing["nonfinite"].any() or not np.isfinite(sketches).all():
        return math.nan
    if 0 < differing["norm"].max() < _SMALLEST_SKETCHED_NORM:
        return math.nan
    larger_norm = max(_joint_norm(a_rows), _joint_norm(b_rows))
    if larger_norm == 0:  # zeros of different sign or dtype
        return 0.0
    return float(np.linalg.norm(sketches[0] - sketches[1])) / larger_norm


def _joint_norm(rows: NDArray[np.void]) -> float:
    norms = rows["norm"]
    return float(np.hypot.reduce(norms[~np.isnan(norms)]))  # opaque dtypes have none
