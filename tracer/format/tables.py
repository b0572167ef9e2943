"""Reads the rows of a trace's tables, from a finished file or from a folder of segments."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .cache import BlockCache
from .chunks import Chunks, chunks_of
from .commits import verified_rows
from .errors import TraceError
from .schema import COMMIT, FORMAT_NAME, FORMAT_VERSION, TABLES

if TYPE_CHECKING:
    import h5py

_BLOCK_BYTES = 1 << 20
_BLOCK_ROWS = {name: _BLOCK_BYTES // dtype.itemsize for name, dtype in TABLES.items()}


class _Part(NamedTuple):
    path: Path
    rows: dict[str, int]
    stamp: tuple[int, int] | None = None  # of a segment that is full, and passed its checksums


class Tables:
    """The rows that were committed when it was opened. It keeps no file open.

    A pickled copy has the same rows, also of a trace that has grown since.
    """

    def __init__(self, path: Path, earlier: "Tables | None" = None) -> None:
        """The full segments that an `earlier` opening has verified are not read again."""
        self.path = path
        self.damage: str | None = None  # why later rows could not be read
        self._parts: list[_Part] = []
        self._lengths = dict.fromkeys(TABLES, 0)
        self._cache = BlockCache()
        self._chunks: dict[str, Chunks | None] = {}
        self._file: h5py.File | None = None
        if path.is_dir():
            self._add_segments(earlier._parts if earlier else [])
        else:
            with opened(path) as file:
                if "origin" in file.attrs:
                    raise TraceError(f"{path} is one segment of a rank; name the run's folder")
                tables = {name: _table(file, name) for name in TABLES}
                self._add(_Part(path, {name: len(table) for name, table in tables.items()}))
                if not file.userblock_size:
                    self._chunks = {
                        n: chunks_of(t, TABLES[n], _BLOCK_ROWS[n]) for n, t in tables.items()
                    }

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """For a burst of reads, in case they need libhdf5, which is slow to open a file."""
        needs_hdf5 = any(self._lengths[name] and not self._chunks.get(name) for name in TABLES)
        with (
            opened(self.path) if needs_hdf5 and self.path.is_file() else nullcontext() as self._file
        ):
            try:
                yield
            finally:
                self._file = None

    def has_rows_of(self, other: "Tables") -> bool:
        return self._parts == other._parts and self.damage == other.damage

    def length(self, table: str) -> int:
        return self._lengths[table]

    def extent(self, segment: Path, *, following: bool = False) -> dict[str, tuple[int, int]]:
        """The range of rows that each table has in a segment, or in the one after it."""
        paths = [part.path for part in self._parts]
        if segment not in paths[:-1]:
            raise TraceError(f"{segment} is not a full segment of {self.path}")
        index = paths.index(segment) + following
        starts = {name: sum(part.rows[name] for part in self._parts[:index]) for name in TABLES}
        return {name: (at, at + self._parts[index].rows[name]) for name, at in starts.items()}

    def rows(self, table: str, start: int, stop: int) -> np.ndarray:
        if not 0 <= start <= stop <= self._lengths[table]:
            raise self.lack_of(table)
        size = _BLOCK_ROWS[table]
        offset = start % size
        if start < stop <= start - offset + size:
            return self._block(table, start - offset)[offset : offset + stop - start]
        pieces = [
            self._block(table, first)[max(start - first, 0) : stop - first]
            for first in range(start - offset, stop, size)
        ]
        return _joined(pieces, table)

    def take(self, table: str, numbers: np.ndarray) -> np.ndarray:
        """A copy of the rows with these numbers."""
        size, row = _BLOCK_ROWS[table], _opaque(table)
        if not len(numbers):
            return np.empty(0, TABLES[table])
        lowest, highest = int(numbers.min()), int(numbers.max())
        if lowest < 0 or highest >= self._lengths[table]:
            raise self.lack_of(table)
        blocks, offsets = np.divmod(numbers.astype(np.intp), size)
        if lowest // size == highest // size:
            return self._block(table, lowest - lowest % size).take(offsets)
        taken = np.empty(len(numbers), row)
        for block in np.flatnonzero(np.bincount(blocks)).tolist():
            wanted = np.flatnonzero(blocks == block)
            taken.put(wanted, self._block(table, block * size).view(row).take(offsets[wanted]))
        return taken.view(TABLES[table])

    def blocks(self, table: str) -> Iterator[np.ndarray]:
        for first in range(0, self.length(table), block_rows(table)):
            yield self._read_block(table, first)

    def lack_of(self, table: str) -> TraceError:
        return TraceError(f"{self.path} is damaged: it refers to rows that '{table}' lacks")

    def _block(self, table: str, start: int) -> np.ndarray:
        block = self._cache.get((table, start))
        if block is None:
            self._cache.put((table, start), block := self._read_block(table, start))
        return block

    def _read_block(self, table: str, start: int) -> np.ndarray:
        if chunks := self._chunks.get(table):
            with _naming(self.path):
                return chunks.read(self.path, start)[: self._lengths[table] - start]
        stop, pieces = start + block_rows(table), []
        for path, rows, _ in self._parts:
            if start < rows[table] and stop > 0:
                with nullcontext(self._file) if self._file else opened(path) as file:
                    pieces.append(_table(file, table)[max(start, 0) : min(stop, rows[table])])
            start, stop = start - rows[table], stop - rows[table]
        return _joined(pieces, table)

    def _add(self, part: _Part) -> None:
        self._parts.append(part)
        self._lengths = {name: self._lengths[name] + part.rows[name] for name in TABLES}

    def _add_segments(self, known: Sequence[_Part]) -> None:
        paths = sorted(self.path.glob("*.h5"))
        for index, path in enumerate(paths):
            try:
                stamp = _stamp(path) if index < len(paths) - 1 else None
                if stamp and [(path, stamp)] == [(p.path, p.stamp) for p in known[index:][:1]]:
                    self._add(known[index])
                    continue
                with opened(path) as file:
                    if list(file.attrs["origin"]) != [self.length(name) for name in TABLES]:
                        raise TraceError(f"the segment before {path} is missing or cut short")
                    rows, whole = _segment_rows(file)
            except TraceError as error:
                if not self._parts:
                    raise
                self.damage = str(error)
                return
            self._add(_Part(path, rows, stamp if whole else None))
            if not whole:
                self.damage = f"the end of {path} fails its checksum"
                return


def _stamp(path: Path) -> tuple[int, int]:
    with _naming(path):
        facts = path.stat()
    return facts.st_ino, facts.st_mtime_ns


def block_rows(table: str) -> int:
    return _BLOCK_ROWS[table]


def _opaque(table: str) -> np.dtype:
    """NumPy copies such rows whole, and others field by field."""
    return np.dtype((np.void, TABLES[table].itemsize))


def _joined(pieces: list[np.ndarray], table: str) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    rows = [piece.view(_opaque(table)) for piece in pieces]
    return np.concatenate(rows).view(TABLES[table]) if rows else np.empty(0, TABLES[table])


@contextmanager
def opened(path: Path) -> Iterator["h5py.File"]:
    import h5py

    with _naming(path), h5py.File(path, "r", locking=False) as file:
        if file.attrs.get("format") != FORMAT_NAME.encode():
            raise TraceError(f"{path} is an HDF5 file, but not a trace")
        if (version := file.attrs["version"]) > FORMAT_VERSION:
            raise TraceError(
                f"{path} has format version {version}, and this ranktrace reads up to "
                f"version {FORMAT_VERSION}; upgrade ranktrace"
            )
        yield file


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise TraceError(f"{path} cannot be read as a trace: {cause}") from error


def plain_dataset(file: "h5py.File", path: str) -> "h5py.Dataset":
    """Refuse anything that would make libhdf5 open another file."""
    import h5py

    found = file.id
    for name in path.encode().split(b"/"):
        is_group = isinstance(found, h5py.h5g.GroupID)
        if not is_group or found.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise ValueError(f"'{path}' leads out of the file")
        found = h5py.h5o.open(found, name)
    if isinstance(found, h5py.h5d.DatasetID):
        settings = found.get_create_plist()
        if settings.get_layout() != h5py.h5d.VIRTUAL and not settings.get_external_count():
            return h5py.Dataset(found, readonly=True)
    raise ValueError(f"'{path}' is not a dataset of this file")


def _table(file: "h5py.File", name: str) -> "h5py.Dataset":
    table = plain_dataset(file, name)
    if table.ndim != 1 or table.id.get_type() != _stored_type(name):
        raise ValueError(f"'{name}' is not the table that the format prescribes")
    return table


@cache
def _stored_type(table: str) -> "h5py.h5t.TypeID":
    """Comparing these is far quicker than making a dtype of one."""
    import h5py

    return h5py.h5t.py_create(TABLES.get(table, COMMIT), logical=True)


def _segment_rows(file: "h5py.File") -> tuple[dict[str, int], bool]:
    if not file.id.links.exists(b"commits"):  # it was thinned
        return {name: len(_table(file, name)) for name in TABLES}, True
    return verified_rows(lambda name: _table(file, name))
