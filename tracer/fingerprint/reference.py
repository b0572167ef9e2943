"""The definition of a fingerprint in NumPy. It is also the path taken without the C kernel."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranktrace._tracer.fingerprint.encodings import Encoding, decode, encoding_of, is_complex
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.format.fingerprint import FINGERPRINT, SKETCH_BUCKETS
from ranktrace._tracer.format.hashing import (
    GOLDEN,
    HASH_SALT,
    StreamingHash,
    Words,
    hash_terms,
    length_term,
)

__all__ = [
    "GOLDEN",
    "HASH_SALT",
    "SPLITMIX_FIRST",
    "SPLITMIX_SECOND",
    "fingerprint",
    "fingerprint_sparse",
    "hash_terms",
    "length_term",
    "signed",
]

SPLITMIX_FIRST = 0xBF58476D1CE4E5B9
SPLITMIX_SECOND = 0x94D049BB133111EB

# Elements at a time. A multiple of 8, so that only the last chunk can end within a word.
CHUNK = 1 << 13


def fingerprint(
    array: NDArray[Any], placement: Placement | None = None, dtype_name: str | None = None
) -> np.void:
    """The fingerprint of `array`.

    For a dtype that NumPy lacks, such as "bfloat16", give its name and any array of its width.
    """
    dtype_name = dtype_name or array.dtype.name
    indices = whole_indices(placement, array.shape)
    digest, statistics = StreamingHash(), ValueStatistics(dtype_name)
    for first, chunk in _chunks(array):
        digest.add(chunk)
        statistics.add(chunk, indices.at(np.arange(first, first + len(chunk), dtype=np.int64)))
    return statistics.row(digest.value())


def fingerprint_sparse(
    shape: tuple[int, ...],
    positions: NDArray[np.int64],
    elements: NDArray[Any],
    placement: Placement | None = None,
    dtype_name: str | None = None,
) -> np.void:
    """The fingerprint of a sparse tensor with `elements` at ascending row-major `positions`."""
    indices = whole_indices(placement, shape)
    # Layouts differ in which zeros they store.
    nonzero = _bytes_of(elements).reshape(-1, elements.itemsize).any(axis=1)
    positions, elements = positions[nonzero], elements[nonzero]
    digest, statistics = StreamingHash(), ValueStatistics(dtype_name or elements.dtype.name)
    digest.add(np.array([math.prod(shape)], dtype=np.int64))
    for _, chunk in _chunks(positions):
        digest.add(chunk)
    for first, chunk in _chunks(elements):
        digest.add(chunk)
        statistics.add(chunk, indices.at(positions[first : first + len(chunk)]))
    return statistics.row(digest.value())


def signed(word: int) -> int:
    """The int64 with the same bits."""
    return word - 2**64 if word >= 2**63 else word


def signs_and_buckets(indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The sign and the bucket of the numbers at `indices` of the whole tensor."""
    rows, lanes = indices >> 5, indices & 31
    keys = _splitmix64(rows.view(np.uint64))
    negative = (keys.view(np.int64) >> lanes) & 1
    rotations = (keys >> 59).view(np.int64)
    return 1 - 2 * negative, (lanes + rotations) & 31


class ValueStatistics:
    """The fields of a fingerprint that come from the elements' values."""

    def __init__(self, dtype_name: str) -> None:
        self._encoding = encoding_of(dtype_name)
        self._complex = is_complex(dtype_name)
        initial = math.nan if self._encoding is Encoding.OPAQUE else 0.0
        self._norm = self._max_abs = initial
        self._nonfinite = 0
        self._sketch = np.full(SKETCH_BUCKETS, initial)

    def add(self, elements: NDArray[Any], indices: NDArray[np.int64]) -> None:
        if self._encoding is Encoding.OPAQUE:
            return
        if self._complex:
            indices = np.stack([2 * indices, 2 * indices + 1], axis=1).reshape(-1)
        with np.errstate(all="ignore"):  # the user's program may have asked NumPy to raise
            values = decode(_bytes_of(elements), self._encoding)
            nonfinite = ~np.isfinite(values)
            values[nonfinite] = 0.0
            self._nonfinite += int(np.count_nonzero(nonfinite))

            largest = float(np.abs(values).max())
            self._max_abs = max(self._max_abs, largest)
            if largest > 0:  # scaled, so that no square overflows or vanishes
                norm = largest * math.sqrt(np.square(values / largest).sum())
                self._norm = math.hypot(self._norm, norm)

            signs, buckets = signs_and_buckets(indices)
            self._sketch += np.bincount(buckets, signs * values, SKETCH_BUCKETS)

    def row(self, hash_value: int) -> np.void:
        fields = (hash_value, self._norm, self._max_abs, self._nonfinite, self._sketch)
        with np.errstate(all="ignore"):
            row: np.void = np.array([fields], dtype=FINGERPRINT)[0]
        return row


def _splitmix64(rows: Words) -> Words:
    z: Words = (rows + np.uint64(1)) * np.uint64(GOLDEN)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(SPLITMIX_FIRST)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(SPLITMIX_SECOND)
    return z ^ (z >> np.uint64(31))


def _chunks(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Pieces in row-major order, each with the position of its first element."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for first in range(0, array.size, CHUNK):
        yield first, flat[first : first + CHUNK]


def _bytes_of(elements: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(elements).view(np.uint8)
