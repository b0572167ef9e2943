"""A strided sequence of integers, such as a shard's indices in the whole tensor.

The same class gives the offsets in memory of a view's elements.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

Positions = TypeVar("Positions")


class StridedWalk(NamedTuple):
    """`start` plus each coordinate times its stride, over the box `sizes` in row-major order."""

    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def over(cls, start: int, sizes: Sequence[int], strides: Sequence[int]) -> "StridedWalk":
        """Make a walk with as few dimensions as possible, at least one, so that its runs are
        longest.
        """
        merged: list[tuple[int, int]] = []
        for size, stride in zip(sizes, strides, strict=True):
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size != 1:
                merged.append((size, stride))
        merged_sizes, merged_strides = zip(*(merged or [(1, 1)]), strict=True)
        return cls(start, merged_sizes, merged_strides)

    @property
    def run_length(self) -> int:
        """The walk is a series of runs of this many consecutive integers."""
        return self.sizes[-1] if self.strides[-1] == 1 else 1

    def at(self, positions: Positions) -> Positions:
        """Return the integers at `positions`, which is an int64 array of NumPy or of torch."""
        remaining: Any = positions
        result: Any = self.start
        for size, stride in zip(self.sizes[:0:-1], self.strides[:0:-1], strict=True):
            result = result + remaining % size * stride
            remaining = remaining // size
        return cast(Positions, result + remaining * self.strides[0])

    def split(self, parts: int) -> "StridedWalk":
        """Return the same walk with every element counted as `parts` consecutive ones."""
        if parts == 1:
            return self
        strides = [parts * stride for stride in self.strides]
        return StridedWalk.over(parts * self.start, (*self.sizes, parts), (*strides, 1))


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
