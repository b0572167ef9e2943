"""How the bytes of a torch dtype are held where there is only NumPy."""

import re

import numpy as np

_IN_NUMPY = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_WIDER_THAN_A_BYTE = {"bfloat16": "<u2", "bits16": "<u2", "complex32": "<u4", "bcomplex32": "<u4"}


def storage_dtype(name: str) -> np.dtype:
    """NumPy's own where it has one, or else unsigned integers with the same bits."""
    return np.dtype(name if _IN_NUMPY.fullmatch(name) else _WIDER_THAN_A_BYTE.get(name, "u1"))


def as_numbers(stored: np.ndarray, name: str) -> np.ndarray:
    """bfloat16 becomes float32, exactly. Other dtypes that NumPy lacks stay as their bits."""
    return (stored.astype("<u4") << 16).view("<f4") if name == "bfloat16" else stored
