"""The hash of a tensor's bytes, in NumPy, as docs/fingerprints.md defines it.

The hash is a sum with one term for each 64-bit word, so that a device can compute the terms in any
order. The reference fingerprint uses this file, and so does the check of a tensor that was kept.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio; spreads the words' positions
HASH_SALT = 0xD6E8FEB86659FD93
_PIECE_BYTES = 1 << 16  # hashed at a time, which bounds the temporary arrays

Words = NDArray[np.uint64]


def hash_of(array: NDArray[Any]) -> int:
    """Return the hash of an array's bytes in row-major order."""
    data = _bytes_of(array)
    running = StreamingHash()
    for start in range(0, len(data), _PIECE_BYTES):
        running.add(data[start : start + _PIECE_BYTES])
    return running.value()


def hash_terms(words: Words, first: int) -> Words:
    """Return what each word adds to the hash, when the first of them is word number `first`."""
    ordinals = np.arange(first + 1, first + 1 + len(words), dtype=np.uint64)
    return _scramble(_scramble(words ^ (ordinals * np.uint64(GOLDEN))) ^ np.uint64(HASH_SALT))


def length_term(byte_count: int) -> int:
    """Return the term for the length, without which trailing zero bytes could go unseen."""
    word_count = (byte_count + 7) // 8
    return int(hash_terms(np.array([byte_count], dtype=np.uint64), word_count)[0])


class StreamingHash:
    """The hash of a stream of bytes. Every piece but the last must be whole words."""

    def __init__(self) -> None:
        self._total = 0
        self._byte_count = 0

    def add(self, piece: NDArray[Any]) -> None:
        assert self._byte_count % 8 == 0
        words = np.zeros((piece.nbytes + 7) // 8, dtype="<u8")
        words.view(np.uint8)[: piece.nbytes] = _bytes_of(piece)
        self._total += int(hash_terms(words, self._byte_count // 8).sum())
        self._byte_count += piece.nbytes

    def value(self) -> int:
        return (self._total + length_term(self._byte_count)) % 2**64


def _scramble(words: Words) -> Words:
    low = words & np.uint64(0xFFFFFFFF)
    high = words >> np.uint64(32)
    scrambled: Words = low * high + (low << np.uint64(32) | high)
    return scrambled


def _bytes_of(elements: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(elements).reshape(-1).view(np.uint8)
