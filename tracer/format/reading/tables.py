"""Reads the rows of a trace's tables, from a finished file or from a folder of segments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ranktrace._tracer.format.errors import TraceError, Unreadable
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5.datasets import FileReplaced, Hdf5File
from ranktrace._tracer.format.reading.block_cache import BlockCache
from ranktrace._tracer.format.reading.commits import has_lost_commits, verified_rows
from ranktrace._tracer.format.reading.successor import IDENTIFYING_BYTES, Successor
from ranktrace._tracer.format.schema import COMMIT, TABLES

_BLOCK_BYTES = 1 << 20
_BLOCK_ROWS = {name: _BLOCK_BYTES // dtype.itemsize for name, dtype in TABLES.items()}
_WITH_COMMITS = {**TABLES, "commits": COMMIT, "followed": np.dtype("u1")}


@dataclass
class _Part:
    """A finished file, or a segment."""

    path: Path
    rows: dict[str, int]
    file: Hdf5File = field(compare=False)
    stamp: tuple[int, int] | None = None  # of a segment that is full, and passed its checksums

    def read(self, table: str, start: int, stop: int) -> np.ndarray:
        try:
            return self.file.read(table, start, stop)
        except FileReplaced:
            if self.file.origin is None:
                raise
        self.file = Hdf5File(self.path, _WITH_COMMITS)  # thinned, with each row at its old number
        return self.file.read(table, start, stop)


class Tables:
    """The rows that were committed when it was opened. It keeps no file open.

    A pickled copy has the same rows, also of a trace that has grown since.
    """

    def __init__(self, path: Path, earlier: "Tables | None" = None) -> None:
        """The full segments that an `earlier` opening has verified are not read again."""
        self._path = path
        self.damage: str | None = None  # why later rows could not be read
        self.is_truncated = False  # then its rows may refer to lost ones, until `salvage` has run
        self.was_compacted = False  # since it was opened
        self._successor: Successor | None = None
        self._parts: list[_Part] = []
        self._lengths = dict.fromkeys(TABLES, 0)
        self._cache = BlockCache()
        require_plain(path)
        if path.is_dir():
            self._add_segments(earlier._parts if earlier else [])
            return
        file = Hdf5File(path, TABLES)
        if file.origin is not None:
            raise Unreadable(f"{path} is one segment of a rank; name the run's folder")
        self._add(_Part(path, _all_rows(file), file))
        if file.truncated:
            self.damage, self.is_truncated = f"{path} lacks its end", True

    @property
    def path(self) -> Path:
        self._follow_compaction()
        return self._path

    def survive_compaction(self, run: Path, names: str) -> None:
        """Once the segments are gone, read the same rows from a file of `run` with such a name."""
        start = self.rows("heap", 0, min(self.length("heap"), IDENTIFYING_BYTES))
        self._successor = Successor(run, names, start.tobytes())

    @property
    def size(self) -> int:
        """The bytes of its rows."""
        return sum(self._lengths[name] * dtype.itemsize for name, dtype in TABLES.items())

    @property
    def stored_bytes(self) -> int:
        """What those take in its files."""
        return sum(
            min(part.file.datasets[name].stored_bytes, part.rows[name] * dtype.itemsize)
            for part in self._parts
            for name, dtype in TABLES.items()
        )

    def cut_short(self, lengths: dict[str, int], damage: str) -> None:
        self._lengths, self.damage, self._cache = self._lengths | lengths, damage, BlockCache()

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
            raise self.missing_rows_error(table)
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
            raise self.missing_rows_error(table)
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

    def damaged(self, cause: str) -> Unreadable:
        return Unreadable(f"{self.path} is damaged: {cause}")

    def missing_rows_error(self, table: str) -> Unreadable:
        return self.damaged(f"it refers to rows that '{table}' lacks")

    def _block(self, table: str, start: int) -> np.ndarray:
        block = self._cache.get((table, start))
        if block is None:
            self._cache.put((table, start), block := self._read_block(table, start))
        return block

    def _read_block(self, table: str, start: int) -> np.ndarray:
        try:
            return self._read_parts(table, start)
        except Unreadable:
            if not self._follow_compaction():
                raise
        return self._read_parts(table, start)

    def _follow_compaction(self) -> bool:
        """Whether it has gone over to the finished file just now."""
        if self._successor is None or self._parts[0].path.exists():  # the first is deleted first
            return False
        file, self._successor = self._successor.find(), None
        if file is None:
            return False
        self._path, self.was_compacted = file.path, True
        self._parts = [_Part(file.path, dict(self._lengths), file)]
        return True

    def _read_parts(self, table: str, start: int) -> np.ndarray:
        stop, pieces = min(start + block_rows(table), self._lengths[table]), []
        for part in self._parts:
            rows = part.rows[table]
            if start < rows and stop > 0:
                pieces.append(part.read(table, max(start, 0), min(stop, rows)))
            start, stop = start - rows, stop - rows
        return _joined(pieces, table)

    def _add(self, part: _Part) -> None:
        self._parts.append(part)
        self._lengths = {name: self._lengths[name] + part.rows[name] for name in TABLES}

    def _add_segments(self, known: Sequence[_Part]) -> None:
        paths = sorted_glob(self.path, "[0-9]*.h5")
        for index, path in enumerate(paths):
            try:
                stamp = _stamp(path) if index < len(paths) - 1 else None
                if stamp and [(path, stamp)] == [(p.path, p.stamp) for p in known[index:][:1]]:
                    self._add(known[index])
                    continue
                file, rows, whole = _verified(path)
                if file.origin != [self.length(name) for name in TABLES]:
                    raise Unreadable(f"the segment before {path} is missing or cut short")
            except Unreadable as error:
                if not self._parts:
                    raise
                self.damage = str(error)
                return
            self._add(_Part(path, rows, file, stamp if whole else None))
            if not whole:
                self.damage = f"the end of {path} fails its checksum"
                return
            if file.truncated:
                self.damage = f"{path} lacks its end"
        if self._parts and not self.damage:
            self.damage = self._loss_after(self._parts[-1])

    def _loss_after(self, last: _Part) -> str | None:
        """Signs that the process wrote more than the last segment vouches for."""
        file = last.file
        was_thinned = "commits" not in file.datasets  # which the newest segments never are
        try:
            if was_thinned or ("followed" in file.datasets and file.read("followed").any()):
                if sorted_glob(self.path, "[0-9]*.h5")[-1:] == [last.path]:  # else it is new
                    return f"the segment after {last.path} is missing"
            elif has_lost_commits(file, last.rows, self._unverified_text):
                return f"the last commits of {last.path} are lost"
        except FileReplaced:  # thinned just now
            pass
        return None

    def _unverified_text(self, row: int) -> str:
        """It may lie beyond the last commit. Empty if it is not there."""
        spans = self._unverified_rows("texts", row, 1).tolist()
        if not spans:
            return ""
        return self._unverified_rows("heap", *spans[0]).tobytes().decode(errors="replace")

    def _unverified_rows(self, table: str, start: int, count: int) -> np.ndarray:
        if start + count <= self._lengths[table]:
            return self.rows(table, start, start + count)
        last = self._parts[-1]
        first = start - (self._lengths[table] - last.rows[table])
        if not 0 <= first < last.file.dataset(table).shape[0]:
            return np.empty(0, TABLES[table])
        return last.file.read(table, first, first + count)


def _verified(segment: Path) -> tuple[Hdf5File, dict[str, int], bool]:
    """With the rows that can be trusted, and whether those are all."""
    file = Hdf5File(segment, _WITH_COMMITS)
    rows = _all_rows(file)
    if "commits" not in file.datasets:  # it was thinned
        return file, rows, True
    try:
        return file, *verified_rows(file)
    except FileReplaced:  # just now
        file = Hdf5File(segment, TABLES)
        return file, _all_rows(file), True


def _all_rows(file: Hdf5File) -> dict[str, int]:
    return {name: file.dataset(name).shape[0] for name in TABLES}


def _stamp(path: Path) -> tuple[int, int]:
    try:
        facts = path.stat()
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from error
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
