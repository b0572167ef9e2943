"""The stored form of a tensor's fingerprint.

tracer/fingerprint computes them, and docs/fingerprints.md defines them.
"""

import numpy as np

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
