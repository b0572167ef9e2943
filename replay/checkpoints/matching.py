"""Finds the tensors that a checkpoint's mark names in the checkpoint's files, by their hashes.

A rank's tensor may have been saved as it is, as a part of the whole that was gathered from all
ranks, or without its padding.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.dtypes import storage_dtype

# ZeRO pads a flat partition with a few zeros for each rank, and saves it without them.
_MAX_PADDING = 1 << 16


class WantedTensor(NamedTuple):
    """A tensor of the training state, which the mark does not hold itself."""

    hash: int
    itemsize: int
    shape: tuple[int, ...]
    whole_shape: tuple[int, ...] | None  # if it is a shard
    offsets: tuple[int, ...] | None  # of a block in the whole
    start: int | None  # of a flat slice in the whole

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "WantedTensor":
        """Read an entry of a mark's index."""
        layout = entry["layout"]
        return cls(
            entry["hash"],
            storage_dtype(layout["dtype"]).itemsize,
            tuple(layout["shape"]),
            tuple(layout["whole_shape"]) if "whole_shape" in layout else None,
            tuple(layout["offsets"]) if "offsets" in layout else None,
            layout.get("start"),
        )

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)


def find_tensors(
    wanted: Iterable[WantedTensor],
    stored: Iterable[np.ndarray],
    hash_of: Callable[[np.ndarray], int | None],
) -> dict[WantedTensor, np.ndarray]:
    """Return the values of those wanted tensors that are stored. Nothing else is read.

    If `hash_of` gives None, as for an array that is too large to read now, its size is enough.
    """
    missing: dict[_Place, set[WantedTensor]] = defaultdict(set)
    for tensor in wanted:
        for place in _places_of(tensor):
            missing[place].add(tensor)
    found: dict[WantedTensor, np.ndarray] = {}
    for array in stored:
        for place, tensors in list(missing.items()):
            tensors -= found.keys()
            if not tensors:
                del missing[place]
                continue
            part = place.part_of(array)
            if part is None:
                continue
            part_hash = hash_of(part)
            for tensor in tensors:
                if part_hash in (tensor.hash, None):
                    found[tensor] = part
        if not missing:
            break
    return found


class _Place(NamedTuple):
    """Where in a stored tensor some wanted ones might lie. Each place is hashed once for all."""

    itemsize: int
    size: int
    whole_shape: tuple[int, ...] | None = None
    block: tuple[tuple[int, int], ...] | None = None  # the start and length along each axis
    start: int = 0
    may_be_padded: bool = False

    def part_of(self, array: np.ndarray) -> np.ndarray | None:
        if array.itemsize != self.itemsize:
            return None
        if self.may_be_padded:
            padding = self.size - array.size
            if array.ndim != 1 or not 0 < padding < min(_MAX_PADDING, array.size):
                return None
            return np.pad(array, (0, padding))
        if self.whole_shape is None:
            return array if array.size == self.size else None
        if array.shape != self.whole_shape:
            return None
        if self.block is None:
            return array.reshape(-1)[self.start : self.start + self.size]
        return array[tuple(slice(start, start + length) for start, length in self.block)]


def _places_of(tensor: WantedTensor) -> Iterator[_Place]:
    plain = _Place(tensor.itemsize, tensor.size)
    yield plain
    if tensor.offsets is not None:
        block = tuple(zip(tensor.offsets, tensor.shape, strict=True))
        yield plain._replace(whole_shape=tensor.whole_shape, block=block)
    elif tensor.start is not None:
        yield plain._replace(whole_shape=tensor.whole_shape, start=tensor.start)
    elif len(tensor.shape) == 1:
        yield plain._replace(may_be_padded=True)
