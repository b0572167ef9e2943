"""Reads the rows of a trace's tables, from a finished file or from a folder of segments.

A live process appends to a series of files, its segments. A segment's `origin` says how many rows
of each table precede it, and a finished file has none. Rows count once a commit, a record with
their checksum, covers them. `followed` is set in a segment when the next one has been begun.

`Tables` hides the difference, and goes on working while a live trace is shrunk or compacted under
it, since neither renumbers rows.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.errors import TraceError, Unreadable
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5.datasets import FileReplaced, Hdf5File
from ranktrace._tracer.format.reading.block_cache import BlockCache
from ranktrace._tracer.format.reading.commits import CommittedRows, has_lost_commits, verified_rows
from ranktrace._tracer.format.schema import COMMIT, TABLES

_BLOCK_BYTES = 1 << 20  # rows are read, cached and compressed in blocks of about this size
_BLOCK_ROWS = {name: _BLOCK_BYTES // dtype.itemsize for name, dtype in TABLES.items()}
_SEGMENT_DATASETS = {**TABLES, "commits": COMMIT, "followed": np.dtype("u1")}
_SEGMENT_NAMES = "[0-9]*.h5"
# The heap begins with the note that has the process's host, pid and time.
_IDENTIFYING_BYTES = 4096


class _FileStamp(NamedTuple):
    """Changes when a file is written or replaced."""

    inode: int
    modified_ns: int


@dataclass
class _SourceFile:
    """A finished file or a segment, and how many of its rows count."""

    path: Path
    rows: dict[str, int]
    file: Hdf5File = field(compare=False)
    stamp: _FileStamp | None = None  # only for a segment that is full, and passed its checksums

    def read(self, table: str, start: int, stop: int) -> np.ndarray:
        try:
            return self.file.read(table, start, stop)
        except FileReplaced:
            is_segment = self.file.origin is not None
            if not is_segment:
                raise
        self.file = Hdf5File(self.path, _SEGMENT_DATASETS)  # the segment's detail was dropped
        return self.file.read(table, start, stop)


class _CompactedFileSearch(NamedTuple):
    """How to recognise the finished file that a folder of segments will become."""

    run: Path
    names: str  # a glob
    heap_start: bytes

    def find(self) -> Hdf5File | None:
        for path in sorted_glob(self.run, self.names):
            with contextlib.suppress(Unreadable):
                file = Hdf5File(path, TABLES)
                if file.read("heap", 0, len(self.heap_start)).tobytes() == self.heap_start:
                    return file
        return None


class Tables:
    """The rows of one process that were committed when it was opened. It keeps no file open.

    A pickled copy has the same rows, also of a trace that has grown since.
    """

    def __init__(self, path: Path, earlier: "Tables | None" = None) -> None:
        """The full segments that an `earlier` opening has verified are not read again."""
        self._path = path
        self.damage: str | None = None  # why later rows could not be read
        self.is_truncated = False  # then its rows may refer to lost ones, until `salvage` has run
        self.was_compacted = False  # since it was opened
        self._compacted_file: _CompactedFileSearch | None = None
        self._sources: list[_SourceFile] = []
        self._lengths = dict.fromkeys(TABLES, 0)
        self._cache = BlockCache()
        require_plain(path)
        if path.is_dir():
            self._add_segments(earlier._sources if earlier else [])
        else:
            self._add_finished_file()

    @property
    def path(self) -> Path:
        """The finished file or the folder of segments."""
        self._follow_compaction()
        return self._path

    @property
    def size(self) -> int:
        """The bytes of all rows, uncompressed."""
        return sum(self._lengths[name] * dtype.itemsize for name, dtype in TABLES.items())

    @property
    def stored_bytes(self) -> int:
        """The bytes that all rows take on disk."""
        total = 0
        for source in self._sources:
            for name, dtype in TABLES.items():
                used = source.rows[name] * dtype.itemsize  # a segment has room for more
                total += min(source.file.datasets[name].stored_bytes, used)
        return total

    # Reading rows

    def length(self, table: str) -> int:
        return self._lengths[table]

    def rows(self, table: str, start: int, stop: int) -> np.ndarray:
        """Return a range of rows. They may be a view of the cache, so do not change them."""
        if not 0 <= start <= stop <= self._lengths[table]:
            raise self.missing_rows_error(table)
        size = _BLOCK_ROWS[table]
        block_start = start - start % size
        if start < stop <= block_start + size:
            return self._cached_block(table, block_start)[start - block_start : stop - block_start]
        pieces = []
        for first in range(block_start, stop, size):
            pieces.append(self._cached_block(table, first)[max(start - first, 0) : stop - first])
        return _concatenate(pieces, table)

    def last_row(self, table: str) -> np.void | None:
        """Return a table's last row, or None if it is empty."""
        count = self._lengths[table]
        return self.rows(table, count - 1, count)[0] if count else None

    def take(self, table: str, numbers: np.ndarray) -> np.ndarray:
        """Return a copy of the rows with these numbers."""
        if not len(numbers):
            return np.empty(0, TABLES[table])
        lowest = int(numbers.min())
        highest = int(numbers.max())
        if lowest < 0 or highest >= self._lengths[table]:
            raise self.missing_rows_error(table)
        size = _BLOCK_ROWS[table]
        blocks, offsets = np.divmod(numbers.astype(np.intp), size)
        if lowest // size == highest // size:
            return self._cached_block(table, lowest - lowest % size).take(offsets)
        opaque = _opaque_row(table)
        taken = np.empty(len(numbers), opaque)
        for block in np.flatnonzero(np.bincount(blocks)).tolist():
            wanted = np.flatnonzero(blocks == block)
            rows = self._cached_block(table, block * size).view(opaque)
            taken.put(wanted, rows.take(offsets[wanted]))
        return taken.view(TABLES[table])

    def blocks(self, table: str) -> Iterator[np.ndarray]:
        """Yield all rows of a table a block at a time, without filling the cache."""
        for first in range(0, self.length(table), block_rows(table)):
            yield self._read_block(table, first)

    # Damage

    def damaged(self, cause: str) -> Unreadable:
        """Return the error for rows that make no sense."""
        return Unreadable(f"{self.path} is damaged: {cause}")

    def missing_rows_error(self, table: str) -> Unreadable:
        """Return the error for a row number beyond the end of a table."""
        return self.damaged(f"it refers to rows that '{table}' lacks")

    def cut_short(self, lengths: dict[str, int], damage: str) -> None:
        """From now on, treat some tables as having fewer rows, because of `damage`."""
        self._lengths = self._lengths | lengths
        self.damage = damage
        self._cache = BlockCache()

    # Live traces

    def has_rows_of(self, other: "Tables") -> bool:
        """Return whether nothing was committed between two openings of one trace."""
        return self._sources == other._sources and self.damage == other.damage

    def extent(self, segment: Path, *, following: bool = False) -> dict[str, range]:
        """Return the rows that each table has in a full segment, or in the one after it."""
        paths = [source.path for source in self._sources]
        if segment not in paths[:-1]:
            raise TraceError(f"{segment} is not a full segment of {self.path}")
        index = paths.index(segment)
        if following:
            index += 1
        extents = {}
        for name in TABLES:
            start = sum(source.rows[name] for source in self._sources[:index])
            extents[name] = range(start, start + self._sources[index].rows[name])
        return extents

    def survive_compaction(self, run: Path, names: str) -> None:
        """Once the segments are gone, read the same rows from a file of `run` with such a name."""
        heap_start = self.rows("heap", 0, min(self.length("heap"), _IDENTIFYING_BYTES))
        self._compacted_file = _CompactedFileSearch(run, names, heap_start.tobytes())

    def _follow_compaction(self) -> bool:
        """Switch to the finished file if the segments are gone. Return whether that happened."""
        search = self._compacted_file
        if search is None or self._sources[0].path.exists():  # the first is deleted first
            return False
        file = search.find()
        self._compacted_file = None
        if file is None:
            return False
        self._path = file.path
        self._sources = [_SourceFile(file.path, dict(self._lengths), file)]
        self.was_compacted = True
        return True

    # Blocks

    def _cached_block(self, table: str, start: int) -> np.ndarray:
        block = self._cache.get((table, start))
        if block is None:
            block = self._read_block(table, start)
            self._cache.put((table, start), block)
        return block

    def _read_block(self, table: str, start: int) -> np.ndarray:
        try:
            return self._read_from_sources(table, start)
        except Unreadable:
            if not self._follow_compaction():
                raise
        return self._read_from_sources(table, start)

    def _read_from_sources(self, table: str, start: int) -> np.ndarray:
        stop = min(start + block_rows(table), self._lengths[table])
        pieces = []
        for source in self._sources:  # `start` and `stop` count from the first row of each
            rows = source.rows[table]
            if start < rows and stop > 0:
                pieces.append(source.read(table, max(start, 0), min(stop, rows)))
            start -= rows
            stop -= rows
        return _concatenate(pieces, table)

    # Opening

    def _add(self, source: _SourceFile) -> None:
        self._sources.append(source)
        self._lengths = {name: self._lengths[name] + source.rows[name] for name in TABLES}

    def _add_finished_file(self) -> None:
        path = self._path
        file = Hdf5File(path, TABLES)
        if file.origin is not None:
            raise Unreadable(f"{path} is one segment of a rank; name the run's folder")
        self._add(_SourceFile(path, _all_rows(file), file))
        if file.truncated:
            self.damage = f"{path} lacks its end"
            self.is_truncated = True

    def _add_segments(self, verified_earlier: Sequence[_SourceFile]) -> None:
        """Add the segments in order. Stop at one that is unreadable, out of place or corrupt."""
        paths = sorted_glob(self.path, _SEGMENT_NAMES)
        earlier_by_path = {source.path: source for source in verified_earlier}
        for index, path in enumerate(paths):
            try:
                is_full = index < len(paths) - 1
                stamp = _stamp_of(path) if is_full else None
                earlier = earlier_by_path.get(path)
                if stamp and earlier and earlier.stamp == stamp and self._comes_next(earlier.file):
                    self._add(earlier)
                    continue
                file, committed = _open_segment(path)
                if not self._comes_next(file):
                    raise Unreadable(f"the segment before {path} is missing or cut short")
            except Unreadable as error:
                if not self._sources:
                    raise
                self.damage = str(error)
                return
            if not committed.are_all:
                self._add(_SourceFile(path, committed.counts, file))
                self.damage = f"the end of {path} fails its checksum"
                return
            self._add(_SourceFile(path, committed.counts, file, stamp))
            if file.truncated:
                self.damage = f"{path} lacks its end"
        if self._sources and not self.damage:
            self.damage = self._describe_missing_end(self._sources[-1])

    def _comes_next(self, segment: Hdf5File) -> bool:
        return bool(segment.origin == [self.length(name) for name in TABLES])

    def _describe_missing_end(self, last: _SourceFile) -> str | None:
        """Return a message if the process wrote more than the last segment's commits cover."""
        file = last.file
        lost_its_detail = "commits" not in file.datasets  # which the newest segments never do
        try:
            if lost_its_detail or ("followed" in file.datasets and file.read("followed").any()):
                paths_now = sorted_glob(self.path, _SEGMENT_NAMES)
                if paths_now and paths_now[-1] == last.path:  # else the next one is new
                    return f"the segment after {last.path} is missing"
            elif has_lost_commits(file, last.rows, self._unverified_text):
                return f"the last commits of {last.path} are lost"
        except FileReplaced:  # its detail was dropped just now
            pass
        return None

    def _unverified_text(self, row: int) -> str:
        """Return a text that may lie beyond the last commit, or nothing if it is not there."""
        spans = self._unverified_rows("texts", row, 1).tolist()
        if not spans:
            return ""
        start, size = spans[0]
        return self._unverified_rows("heap", start, size).tobytes().decode(errors="replace")

    def _unverified_rows(self, table: str, start: int, count: int) -> np.ndarray:
        if start + count <= self._lengths[table]:
            return self.rows(table, start, start + count)
        last = self._sources[-1]
        first = start - (self._lengths[table] - last.rows[table])
        if not 0 <= first < last.file.dataset(table).shape[0]:
            return np.empty(0, TABLES[table])
        return last.file.read(table, first, first + count)


def block_rows(table: str) -> int:
    """Return how many rows a block of a table has."""
    return _BLOCK_ROWS[table]


def _open_segment(path: Path) -> tuple[Hdf5File, CommittedRows]:
    file = Hdf5File(path, _SEGMENT_DATASETS)
    all_rows = _all_rows(file)
    if "commits" not in file.datasets:  # it was written anew, whole, when its detail was dropped
        return file, CommittedRows(all_rows, are_all=True)
    try:
        return file, verified_rows(file)
    except FileReplaced:  # its detail was dropped just now
        file = Hdf5File(path, TABLES)
        return file, CommittedRows(_all_rows(file), are_all=True)


def _all_rows(file: Hdf5File) -> dict[str, int]:
    return {name: file.dataset(name).shape[0] for name in TABLES}


def _stamp_of(path: Path) -> _FileStamp:
    try:
        status = path.stat()
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from error
    return _FileStamp(status.st_ino, status.st_mtime_ns)


def _opaque_row(table: str) -> np.dtype:
    """Return a dtype without fields for a table's rows. NumPy copies others field by field."""
    return np.dtype((np.void, TABLES[table].itemsize))


def _concatenate(pieces: list[np.ndarray], table: str) -> np.ndarray:
    if not pieces:
        return np.empty(0, TABLES[table])
    if len(pieces) == 1:
        return pieces[0]
    opaque = [piece.view(_opaque_row(table)) for piece in pieces]
    return np.concatenate(opaque).view(TABLES[table])
