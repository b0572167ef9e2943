"""Where a shard lies in the whole tensor, which decides the signs and buckets of its sketch."""

import functools
import math
from dataclasses import dataclass

from ranktrace._tracer.fingerprint.walk import StridedWalk, row_major_strides


@dataclass(frozen=True)
class Block:
    """The local tensor is the box at `offsets` of the whole tensor."""

    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class FlatSlice:
    """The local tensor's elements, in order, are the whole's from row-major index `start`."""

    whole_shape: tuple[int, ...]
    start: int


Placement = Block | FlatSlice


@functools.lru_cache(maxsize=16384)
def whole_indices(placement: Placement | None, shape: tuple[int, ...]) -> StridedWalk:
    """The row-major index in the whole tensor of each element of a local tensor of `shape`."""
    count = math.prod(shape)
    # Frameworks give an empty shard any shape and offset that suits them.
    if placement is None or count == 0:
        return StridedWalk.over(0, (count,), (1,))
    if not _fits(placement, shape):
        raise ValueError(f"a tensor of shape {tuple(shape)} does not fit {placement}")
    if isinstance(placement, FlatSlice):
        return StridedWalk.over(placement.start, (count,), (1,))
    strides = row_major_strides(placement.whole_shape)
    start = sum(offset * stride for offset, stride in zip(placement.offsets, strides, strict=True))
    return StridedWalk.over(start, shape, strides)


def _fits(placement: Placement, shape: tuple[int, ...]) -> bool:
    whole_shape = placement.whole_shape
    if isinstance(placement, FlatSlice):
        return 0 <= placement.start <= math.prod(whole_shape) - math.prod(shape)
    return len(shape) == len(whole_shape) == len(placement.offsets) and all(
        0 <= offset <= whole - size
        for offset, size, whole in zip(placement.offsets, shape, whole_shape, strict=True)
    )
