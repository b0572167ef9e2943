"""Writes one segment: a preallocated HDF5 file that is filled with plain `pwrite` calls.

libhdf5 only lays out the header, in memory. It never touches a file inside training, because
it segfaults on a full disk and leaves a file unreadable when it is killed between two writes.
"""

import io
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from .schema import COMMIT, FORMAT_NAME, FORMAT_VERSION, TABLES

_ROW_SIZES = [dtype.itemsize for dtype in TABLES.values()]
_COMMIT_BODY = struct.Struct(f"<{2 * len(TABLES)}I")


class Mark(NamedTuple):
    """How far a segment is filled: rows and running checksum of each table, and commits."""

    rows: tuple[int, ...] = (0,) * len(TABLES)
    crcs: tuple[int, ...] = (0,) * len(TABLES)
    commits: int = 0


class Segment:
    def __init__(self, path: Path, capacity: Mapping[str, int], origin: Sequence[int]) -> None:
        """`origin` is the number of rows that each table has in earlier segments."""
        self._capacity = [capacity[name] for name in TABLES]
        self._most_commits = capacity["commits"]
        image, offsets = _lay_out(capacity, origin)
        self._offsets = [offsets[name] for name in TABLES]
        self._commits_offset = offsets["commits"]
        draft = path.with_suffix(".tmp")
        self._fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            os.ftruncate(self._fd, image.size)
            for offset, data in image.writes:
                self._write(data, offset)
            draft.rename(path)
        except OSError:
            self.close()
            raise

    def fits(self, mark: Mark, chunks: Sequence[bytearray]) -> bool:
        return mark.commits < self._most_commits and all(
            rows + len(chunk) // size <= most
            for rows, chunk, size, most in zip(
                mark.rows, chunks, _ROW_SIZES, self._capacity, strict=True
            )
        )

    def append(self, mark: Mark, chunks: Sequence[bytearray]) -> Mark:
        """Write each table's new rows after `mark`, then the commit that makes them count."""
        rows, crcs = list(mark.rows), list(mark.crcs)
        for table, chunk in enumerate(chunks):
            if chunk:
                self._write(chunk, self._offsets[table] + rows[table] * _ROW_SIZES[table])
                rows[table] += len(chunk) // _ROW_SIZES[table]
                crcs[table] = zlib.crc32(chunk, crcs[table])
        body = _COMMIT_BODY.pack(*rows, *crcs)
        commit = body + zlib.crc32(body).to_bytes(4, "little")
        self._write(commit, self._commits_offset + mark.commits * COMMIT.itemsize)
        return Mark(tuple(rows), tuple(crcs), mark.commits + 1)

    def close(self) -> None:
        os.close(self._fd)

    def _write(self, data: bytes | bytearray, offset: int) -> None:
        while (written := os.pwrite(self._fd, data, offset)) < len(data):
            data, offset = data[written:], offset + written


def stamp(file: h5py.File) -> None:
    file.attrs["format"] = np.bytes_(FORMAT_NAME)
    file.attrs["version"] = np.uint32(FORMAT_VERSION)


class _Image(io.RawIOBase):
    """Stands in for a file, and remembers what libhdf5 would have written where."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Any) -> int:
        return 0


def _lay_out(capacity: Mapping[str, int], origin: Sequence[int]) -> tuple[_Image, dict[str, int]]:
    image, offsets = _Image(), {}
    with h5py.File(image, "w", libver=("v110", "v110")) as file:
        stamp(file)
        file.attrs["origin"] = np.array(origin, "<u8")
        for name, dtype in {**TABLES, "commits": COMMIT}.items():
            options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            table = file.create_dataset(
                name, (capacity[name],), dtype, dcpl=options, fill_time="never"
            )
            offsets[name] = table.id.get_offset()
    return image, offsets
