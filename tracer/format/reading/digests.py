"""What rules ask of nearly every reading, worked out for many readings at once.

A digest takes a twentieth of the room of its fingerprints, so it can stay in memory, and those are
read once however many rules ask.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.reading.texts import RowCache, TextTable
from ranktrace._tracer.format.schema import DROPPED
from ranktrace._tracer.format.vocabulary import Role

TensorKey = tuple[str, str]  # a tensor's owner and name

_PAGE = 512  # readings
_MOST_TENSORS = 1 << 17  # of a reading, on average
_NONZERO, _NONFINITE = 1, 2
_SUMMED_ROLES = (Role.LOCAL_GRADIENT, Role.GRADIENT, Role.SENT, Role.RECEIVED)


class TensorSet:
    """Which tensors a reading has. The readings of most steps share one."""

    def __init__(self, keys: Sequence[TensorKey], layouts: Sequence[dict[str, Any]]) -> None:
        self.keys, self.layouts = keys, layouts
        self._marked: dict[tuple[bytes, int], frozenset[TensorKey]] = {}

    @cached_property
    def key_set(self) -> frozenset[TensorKey]:
        return frozenset(self.keys)

    @cached_property
    def has_shards(self) -> bool:
        return any("whole_shape" in layout for layout in self.layouts)

    @cached_property
    def names_hash(self) -> int:
        """The same on every rank that has these names in this order."""
        names = ascii([name for _, name in self.keys]).encode()
        return int.from_bytes(hashlib.blake2b(names, digest_size=8).digest(), "little")

    def marked(self, marks: bytes, mark: int) -> frozenset[TensorKey]:
        if (marks, mark) not in self._marked:
            keys = frozenset(compress(self.keys, (each & mark for each in marks)))
            self._marked[marks, mark] = keys
        return self._marked[marks, mark]


class Digest(NamedTuple):
    """Of one reading. It is empty if the detail was dropped."""

    contents: TensorSet
    hashes: np.ndarray
    marks: bytes
    norm: float  # of all tensors as one vector
    first_value: int  # the first tensor's row of `values` plus 1, or 0
    sketch: np.ndarray  # of all tensors' sketches, for the roles that ranks add up; else NaN

    @property
    def keys(self) -> frozenset[TensorKey]:
        return self.contents.key_set

    @property
    def nonzero(self) -> frozenset[TensorKey]:
        """The tensors that have a finite element other than zero."""
        return self.contents.marked(self.marks, _NONZERO)

    @property
    def nonfinite(self) -> frozenset[TensorKey]:
        return self.contents.marked(self.marks, _NONFINITE)


class _Page(NamedTuple):
    contents: list[TensorSet]
    bounds: np.ndarray  # where each reading starts in `hashes` and `marks`, and the last one ends
    hashes: np.ndarray
    marks: bytes
    norms: np.ndarray
    first_values: np.ndarray
    sketch_rows: np.ndarray
    sketches: np.ndarray


class Digests:
    def __init__(self, tables: Tables, texts: TextTable) -> None:
        self._tables, self._texts = tables, texts
        self._pages = RowCache(self._read_page)
        self._contents: dict[tuple[int, bytes], TensorSet] = {}

    def of(self, row: int) -> Digest:
        """`row` is one of `readings`."""
        number, at = divmod(row, _PAGE)
        contents, bounds, hashes, marks, norms, values, sketch_rows, sketches = self._pages[number]
        span = slice(bounds.item(at), bounds.item(at + 1))
        sketch = sketches[sketch_rows.item(at)]
        return Digest(
            contents[at], hashes[span], marks[span], norms.item(at), values.item(at), sketch
        )

    def _read_page(self, number: int) -> _Page:
        tables, start = self._tables, number * _PAGE
        readings = tables.rows("readings", start, min(start + _PAGE, tables.length("readings")))
        counts = self._detailed_counts(readings)
        bounds = np.concatenate([[0], np.cumsum(counts)])
        shifts = np.repeat(readings["first"].astype(np.int64) - bounds[:-1], counts)
        tensors = tables.take("tensors", np.arange(bounds[-1]) + shifts)
        fingerprints = tables.take("fingerprints", tensors["fingerprint"])

        marks = (fingerprints["norm"] > 0) * _NONZERO + (fingerprints["nonfinite"] > 0) * _NONFINITE
        norms, values = np.zeros(len(readings)), np.zeros(len(readings), np.uint64)
        if len(starts := bounds[:-1][counts > 0]):
            with np.errstate(over="ignore", invalid="ignore"):
                norms[counts > 0] = np.hypot.reduceat(fingerprints["norm"], starts)
            values[counts > 0] = tensors["value"][starts]
        return _Page(
            self._contents_of(readings["owner"], tensors, bounds),
            bounds.astype(np.uint32),
            fingerprints["hash"].copy(),
            marks.astype("u1").tobytes(),
            norms,
            values,
            *self._sketches(readings["role"], fingerprints["sketch"], bounds),
        )

    def _detailed_counts(self, readings: np.ndarray) -> np.ndarray:
        counts, length = readings["count"].astype(np.int64), self._tables.length("tensors")
        if counts.max() > length:
            raise self._tables.missing_rows_error("tensors")
        if counts.sum() > _PAGE * _MOST_TENSORS:
            raise self._tables.damaged(f"its readings have over {_MOST_TENSORS:,} tensors each")
        first = self._tables.take("tensors", readings["first"][counts > 0])
        counts[counts > 0] *= first["fingerprint"] != DROPPED
        return counts

    def _contents_of(
        self, owners: np.ndarray, tensors: np.ndarray, bounds: np.ndarray
    ) -> list[TensorSet]:
        pairs = np.stack([tensors["name"], tensors["layout"]], axis=1)
        data, offsets = pairs.tobytes(), (bounds * 2 * pairs.itemsize).tolist()
        keys = list(zip(owners.tolist(), (data[a:b] for a, b in pairwise(offsets)), strict=True))
        for owner, each in set(keys).difference(self._contents):
            rows = np.frombuffer(each, pairs.dtype).reshape(-1, 2).tolist()
            self._contents[owner, each] = TensorSet(
                [(self._texts.plain[owner], self._texts.plain[name]) for name, _ in rows],
                [self._texts.layouts[layout] for _, layout in rows],
            )
        return [self._contents[key] for key in keys]

    def _sketches(
        self, roles: np.ndarray, sketches: np.ndarray, bounds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        summed = [row for row in set(roles.tolist()) if self._texts.plain[row] in _SUMMED_ROLES]
        counts = np.diff(bounds)
        chosen = np.flatnonzero(np.isin(roles, summed) & (counts > 0))
        rows = np.zeros(len(roles), np.uint16)
        rows[chosen] = 1 + np.arange(len(chosen))
        found = np.full((1 + len(chosen), SKETCH_BUCKETS), np.nan, np.float32)
        for count in set(counts[chosen].tolist()):
            alike = chosen[counts[chosen] == count]
            joined = sketches[bounds[alike, None] + np.arange(count)].reshape(len(alike), -1)
            with np.errstate(all="ignore"):
                found[rows[alike]] = joined @ _projection(count) if count > 1 else joined
        return rows, found


@lru_cache(8)
def _projection(tensors: int) -> np.ndarray:
    """It is linear and keeps lengths, as a sketch does. Every process must draw the same one."""
    shape = (tensors * SKETCH_BUCKETS, SKETCH_BUCKETS)
    normal = np.random.RandomState(0).standard_normal(shape)
    return np.asarray(normal / SKETCH_BUCKETS**0.5, np.float32)
