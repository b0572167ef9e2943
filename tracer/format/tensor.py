"""One tensor as a trace knows it."""

import math
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.dtypes import as_numbers, storage_dtype


class RecordedTensor(NamedTuple):
    name: str
    layout: dict[str, Any]
    fingerprint: np.void
    tiny: bytes | None = None  # its bytes, and zeros after them

    @property
    def hash(self) -> int:
        return int(self.fingerprint["hash"])

    @property
    def norm(self) -> float:
        return float(self.fingerprint["norm"])

    @property
    def values(self) -> np.ndarray | None:
        """None unless it is tiny."""
        return _values(self.tiny, self.layout)

    @property
    def value(self) -> float | None:
        """None unless it is one real number."""
        return number_in(self.tiny, self.layout)

    @property
    def is_finite(self) -> bool:
        return not self.fingerprint["nonfinite"]

    @property
    def is_zero(self) -> bool:
        return self.norm == 0 and self.is_finite

    def same_as(self, other: "RecordedTensor") -> bool:
        return self.hash == other.hash and self.layout == other.layout


def _values(tiny: bytes | None, layout: dict[str, Any]) -> np.ndarray | None:
    if tiny is None:
        return None
    shape, dtype = layout["shape"], layout["dtype"]
    stored = np.frombuffer(tiny, storage_dtype(dtype), math.prod(shape))
    return as_numbers(stored, dtype).reshape(shape)


def number_in(tiny: bytes | None, layout: dict[str, Any]) -> float | None:
    values = _values(tiny, layout)
    is_real = values is not None and values.size == 1 and values.dtype.kind != "c"
    return float(values.item()) if values is not None and is_real else None


def shard_view(whole: np.ndarray, layout: dict[str, Any]) -> np.ndarray | None:
    """The view of the whole tensor that a shard covers, in the shard's shape. None if unknown."""
    if "offsets" in layout:
        sides = zip(layout["offsets"], layout["shape"], strict=True)
        box: Any = (*(slice(at, at + size) for at, size in sides), ...)  # a view of a scalar too
        return np.asarray(whole[box])
    if "start" in layout:
        flat = whole.reshape(-1)[layout["start"] :][: math.prod(layout["shape"])]
        return flat.reshape(layout["shape"])
    return None
