"""Caches the parts of the fingerprints that rules ask for in every step.

A reading's digest has each tensor's hash, whether the tensor is zero or non-finite, and the norm of
all tensors together. It takes a twentieth of the memory of the fingerprints, so a rank's digests
stay in memory, and its fingerprints are read once however many rules ask. `Reading.digest` is the
way in. Digests are computed with NumPy, for a page of readings at a time.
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

# All fingerprints of a page are in memory at once, which is the peak of a worker for a large model.
_READINGS_PER_PAGE = 256
# The limit on a page's average number of tensors for each reading. A crafted file could otherwise
# refer to the same rows again and again, and exhaust the memory.
_MAX_TENSORS_PER_READING = 1 << 17
# The bits of `Digest.flags`.
_NONZERO = 1
_NONFINITE = 2
# Ranks add these up, so only their digests need a sketch.
_SUMMED_ROLES = (Role.LOCAL_GRADIENT, Role.GRADIENT, Role.SENT, Role.RECEIVED)


class TensorSet:
    """The names and layouts of a reading's tensors. Readings with the same ones share an object."""

    def __init__(self, keys: Sequence[TensorKey], layouts: Sequence[dict[str, Any]]) -> None:
        self.keys = keys
        self.layouts = layouts
        self._keys_by_flag: dict[tuple[bytes, int], frozenset[TensorKey]] = {}

    @cached_property
    def key_set(self) -> frozenset[TensorKey]:
        return frozenset(self.keys)

    @cached_property
    def has_shards(self) -> bool:
        return any("whole_shape" in layout for layout in self.layouts)

    @cached_property
    def names_hash(self) -> int:
        """A hash that is the same on every rank that has these names in this order."""
        names = ascii([name for _, name in self.keys]).encode()
        return int.from_bytes(hashlib.blake2b(names, digest_size=8).digest(), "little")

    def keys_with_flag(self, flags: bytes, flag: int) -> frozenset[TensorKey]:
        """Return the keys of the tensors whose byte in `flags` has the bit `flag` set."""
        if (flags, flag) not in self._keys_by_flag:
            has_flag = [byte & flag for byte in flags]
            self._keys_by_flag[flags, flag] = frozenset(compress(self.keys, has_flag))
        return self._keys_by_flag[flags, flag]


class Digest(NamedTuple):
    """The digest of one reading. It has no tensors if `--max-size` dropped the fingerprints."""

    contents: TensorSet
    hashes: np.ndarray  # one for each tensor
    flags: bytes  # one for each tensor: whether it is nonzero, and whether it is non-finite
    norm: float  # of all tensors as one vector
    first_value: int  # the first tensor's row of the table `values` plus 1, or 0 if it has none
    sketch: np.ndarray  # a projection of all tensors' sketches; NaN unless ranks add up the role

    @property
    def tensor_count(self) -> int:
        return len(self.flags)

    @property
    def keys(self) -> frozenset[TensorKey]:
        return self.contents.key_set

    @property
    def nonzero(self) -> frozenset[TensorKey]:
        """The tensors that have a finite element other than zero."""
        return self.contents.keys_with_flag(self.flags, _NONZERO)

    @property
    def nonfinite(self) -> frozenset[TensorKey]:
        """The tensors that have a NaN or an infinity."""
        return self.contents.keys_with_flag(self.flags, _NONFINITE)


class _DigestPage(NamedTuple):
    """The digests of consecutive readings, as columns."""

    tensor_sets: list[TensorSet]
    bounds: np.ndarray  # where each reading starts in `hashes` and `flags`, and the last one ends
    hashes: np.ndarray
    flags: bytes
    norms: np.ndarray
    first_values: np.ndarray
    sketch_rows: np.ndarray  # each reading's row of `sketches`
    sketches: np.ndarray  # row 0 is NaN, for the readings that have no sketch


class Digests:
    """The digests of all readings of one trace file, computed when they are first asked for."""

    def __init__(self, tables: Tables, texts: TextTable) -> None:
        self._tables = tables
        self._texts = texts
        self._pages = RowCache(self._read_page)
        self._tensor_sets: dict[tuple[int, bytes], TensorSet] = {}

    def of(self, row: int) -> Digest:
        """Return the digest of a row of the table `readings`."""
        page_number, at = divmod(row, _READINGS_PER_PAGE)
        # Unpacking is quicker than eight attribute lookups, and this runs for every reading.
        sets, bounds, hashes, flags, norms, values, sketch_rows, sketches = self._pages[page_number]
        span = slice(bounds.item(at), bounds.item(at + 1))
        sketch = sketches[sketch_rows.item(at)]
        return Digest(sets[at], hashes[span], flags[span], norms.item(at), values.item(at), sketch)

    def _read_page(self, page_number: int) -> _DigestPage:
        tables = self._tables
        start = page_number * _READINGS_PER_PAGE
        stop = min(start + _READINGS_PER_PAGE, tables.length("readings"))
        readings = tables.rows("readings", start, stop)

        counts = self._tensor_counts(readings)
        bounds = np.concatenate([[0], np.cumsum(counts)])
        # Each reading's tensors are a range of rows that begins at `first`. Join those ranges.
        shifts = np.repeat(readings["first"].astype(np.int64) - bounds[:-1], counts)
        tensor_rows = np.arange(bounds[-1]) + shifts
        tensors = tables.take("tensors", tensor_rows)
        fingerprints = tables.take("fingerprints", tensors["fingerprint"])

        flags = np.zeros(len(fingerprints), np.uint8)
        flags[fingerprints["norm"] > 0] = _NONZERO
        flags[fingerprints["nonfinite"] > 0] |= _NONFINITE

        norms = np.zeros(len(readings))
        first_values = np.zeros(len(readings), np.uint64)
        has_tensors = counts > 0
        if has_tensors.any():
            starts = bounds[:-1][has_tensors]
            with np.errstate(over="ignore", invalid="ignore"):
                norms[has_tensors] = np.hypot.reduceat(fingerprints["norm"], starts)
            first_values[has_tensors] = tensors["value"][starts]

        tensor_sets = self._tensor_sets_of(readings["owner"], tensors, bounds)
        sketch_rows, sketches = self._sketches(readings["role"], fingerprints["sketch"], bounds)
        return _DigestPage(
            tensor_sets=tensor_sets,
            bounds=bounds.astype(np.uint32),
            hashes=fingerprints["hash"].copy(),
            flags=flags.tobytes(),
            norms=norms,
            first_values=first_values,
            sketch_rows=sketch_rows,
            sketches=sketches,
        )

    def _tensor_counts(self, readings: np.ndarray) -> np.ndarray:
        """Return how many tensors each reading has, which is 0 if its detail was dropped."""
        counts = readings["count"].astype(np.int64)
        if counts.max() > self._tables.length("tensors"):
            raise self._tables.missing_rows_error("tensors")
        if counts.sum() > _READINGS_PER_PAGE * _MAX_TENSORS_PER_READING:
            limit = _MAX_TENSORS_PER_READING
            raise self._tables.damaged(f"its readings have over {limit:,} tensors each")
        with_tensors = np.flatnonzero(counts)
        first_tensors = self._tables.take("tensors", readings["first"][with_tensors])
        counts[with_tensors[first_tensors["fingerprint"] == DROPPED]] = 0
        return counts

    def _tensor_sets_of(
        self, owners: np.ndarray, tensors: np.ndarray, bounds: np.ndarray
    ) -> list[TensorSet]:
        """Return each reading's set, looked up by its owner and its raw names and layouts."""
        pairs = np.stack([tensors["name"], tensors["layout"]], axis=1)
        data = pairs.tobytes()
        offsets = (bounds * 2 * pairs.itemsize).tolist()
        raw_sets = [data[start:stop] for start, stop in pairwise(offsets)]
        lookups = list(zip(owners.tolist(), raw_sets, strict=True))

        texts = self._texts
        for owner, raw_set in set(lookups).difference(self._tensor_sets):
            rows = np.frombuffer(raw_set, pairs.dtype).reshape(-1, 2).tolist()
            keys = [(texts.plain[owner], texts.plain[name]) for name, _ in rows]
            layouts = [texts.layouts[layout] for _, layout in rows]
            self._tensor_sets[owner, raw_set] = TensorSet(keys, layouts)
        return [self._tensor_sets[lookup] for lookup in lookups]

    def _sketches(
        self, roles: np.ndarray, tensor_sketches: np.ndarray, bounds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a page's `sketch_rows` and `sketches`."""
        summed = [role for role in set(roles.tolist()) if self._texts.plain[role] in _SUMMED_ROLES]
        counts = np.diff(bounds)
        sketched = np.flatnonzero(np.isin(roles, summed) & (counts > 0))
        rows = np.zeros(len(roles), np.uint16)
        rows[sketched] = 1 + np.arange(len(sketched))
        sketches = np.full((1 + len(sketched), SKETCH_BUCKETS), np.nan, np.float32)
        # The readings with equally many tensors are projected in one matrix product.
        for count in set(counts[sketched].tolist()):
            batch = sketched[counts[sketched] == count]
            joined = tensor_sketches[bounds[batch, None] + np.arange(count)].reshape(len(batch), -1)
            with np.errstate(all="ignore"):
                sketches[rows[batch]] = joined @ _projection(count) if count > 1 else joined
        return rows, sketches


@lru_cache(8)
def _projection(tensor_count: int) -> np.ndarray:
    """Return the random matrix that projects the sketches of several tensors onto one.

    Like a sketch, it is linear and roughly keeps lengths. The seed is fixed because every process
    must draw the same matrix.
    """
    shape = (tensor_count * SKETCH_BUCKETS, SKETCH_BUCKETS)
    normal = np.random.RandomState(0).standard_normal(shape)
    return np.asarray(normal / SKETCH_BUCKETS**0.5, np.float32)
