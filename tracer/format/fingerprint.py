"""What a stored fingerprint is, and what can be learnt from two of them."""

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
