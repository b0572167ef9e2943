"""One tensor as a trace holds it: a name, a layout, a fingerprint and, if it is tiny, its values.

A layout is a dict with `dtype` and `shape`. A shard's also has `whole_shape`, and `offsets` or
`start` if its place in the whole tensor is known. A tensor from inside a wrapper subclass, such as
the codes of a quantised weight, has the shape that it `encodes`. Scales and the like are also
marked `auxiliary`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.dtypes import as_numbers, storage_dtype


class RecordedTensor(NamedTuple):
    """A tensor at the moment when the recorder read it."""

    name: str
    layout: dict[str, Any]
    fingerprint: np.void  # one row of FINGERPRINT
    tiny: bytes | None = None  # the bytes of a tensor of up to TINY_BYTES, and zeros after them

    @property
    def hash(self) -> int:
        return int(self.fingerprint["hash"])

    @property
    def norm(self) -> float:
        return float(self.fingerprint["norm"])

    @property
    def whole_shape(self) -> list[int]:
        """The shape of the program's tensor, of which this may be a shard or the codes."""
        layout = self.layout
        return list(layout.get("whole_shape", layout.get("encodes", layout["shape"])))

    @property
    def sketch(self) -> np.ndarray:
        """The sketch in float64, so that arithmetic on it adds no rounding."""
        return np.asarray(self.fingerprint["sketch"], np.float64)

    @property
    def values(self) -> np.ndarray | None:
        """The elements of a tiny tensor. None for a larger one, whose elements are not stored."""
        return _tiny_values(self.tiny, self.layout)

    @property
    def value(self) -> float | None:
        """The value of a tensor that is one real number, and otherwise None."""
        return number_in(self.tiny, self.layout)

    @property
    def is_finite(self) -> bool:
        return not self.fingerprint["nonfinite"]

    @property
    def is_zero(self) -> bool:
        return self.norm == 0 and self.is_finite

    def same_as(self, other: "RecordedTensor") -> bool:
        """Return whether both tensors have the same bytes in the same layout."""
        return self.hash == other.hash and self.layout == other.layout


def number_in(tiny: bytes | None, layout: dict[str, Any]) -> float | None:
    """Return the value of a tiny tensor that is one real number, and otherwise None."""
    values = _tiny_values(tiny, layout)
    if values is None or values.size != 1 or values.dtype.kind == "c":
        return None
    return float(values.item())


def shard_view(whole: np.ndarray, layout: dict[str, Any]) -> np.ndarray | None:
    """Return the view of `whole` that a shard covers, or None if its layout does not say."""
    shape = layout["shape"]
    if "offsets" in layout:
        sides = zip(layout["offsets"], shape, strict=True)
        box: list[Any] = [slice(offset, offset + size) for offset, size in sides]
        return np.asarray(whole[(*box, ...)])  # with the ellipsis, a scalar gives a view too
    if "start" in layout:
        flat = whole.reshape(-1)[layout["start"] :][: math.prod(shape)]
        return flat.reshape(shape)
    return None


def _tiny_values(tiny: bytes | None, layout: dict[str, Any]) -> np.ndarray | None:
    if tiny is None:
        return None
    shape = layout["shape"]
    stored = np.frombuffer(tiny, storage_dtype(layout["dtype"]), math.prod(shape))
    return as_numbers(stored, layout["dtype"]).reshape(shape)
