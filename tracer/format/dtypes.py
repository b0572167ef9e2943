"""Maps torch's dtypes to NumPy's, for code that stores or reads tensors without torch."""

import re

import numpy as np

_IN_NUMPY = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
# Of the dtypes that NumPy lacks. All others, such as the float8 family, take one byte.
_WIDER_THAN_A_BYTE = {"bfloat16": "<u2", "bits16": "<u2", "complex32": "<u4", "bcomplex32": "<u4"}


def storage_dtype(name: str) -> np.dtype:
    """Return NumPy's dtype of that name, or else unsigned integers with the same bits."""
    if _IN_NUMPY.fullmatch(name):
        return np.dtype(name)
    return np.dtype(_WIDER_THAN_A_BYTE.get(name, "u1"))


def as_numbers(stored: np.ndarray, name: str) -> np.ndarray:
    """Convert stored bfloat16 to float32, exactly. Other dtypes are returned as they are stored."""
    if name == "bfloat16":
        return np.asarray(stored.astype("<u4") << 16).view("<f4")
    return stored
