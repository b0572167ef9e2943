"""Writes one segment: a preallocated HDF5 file that is filled with plain `pwrite` calls."""

import os
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import sub
from pathlib import Path
from zlib import crc32

import numpy as np

from ranktrace._tracer.format.hdf5.file_image import FileImage, new_file, reserve, write_at
from ranktrace._tracer.format.schema import COMMIT, TABLES

_TABLE_NUMBERS = range(len(TABLES))
_commit_body = struct.Struct(f"<{2 * len(TABLES)}I").pack


# How far a segment is filled: each table's rows, with those of earlier segments, and its running
# checksum; and the number of commits.
SegmentPosition = tuple[Sequence[int], Sequence[int], int]
EMPTY: SegmentPosition = ((0,) * len(TABLES), (0,) * len(TABLES), 0)

# Runs the jobs that touch the file system, in order. It is also told how many bytes each holds.
Runner = Callable[[Callable[[], object], int], None]


def run_now(job: Callable[[], object], _size: int) -> None:
    job()


class Segment:
    def __init__(
        self, path: Path, capacity: Mapping[str, int], origin: Sequence[int], run: Runner = run_now
    ) -> None:
        """`origin` is the number of rows that each table has in earlier segments."""
        image, offsets = _lay_out(capacity, origin)
        self._origin, self._most_commits = origin, capacity["commits"]
        # For each table: the size of a row, where row 0 would lie, and the end of its rows here.
        self._tables = [
            (dtype.itemsize, offsets[name] - first * dtype.itemsize, first + capacity[name])
            for (name, dtype), first in zip(TABLES.items(), origin, strict=True)
        ]
        self._commits_offset = offsets["commits"]
        self._followed_offset = offsets["followed"]
        self._run, self._fd = run, -1

        def create() -> None:
            self._fd = image.create(path)

        run(create, 0)

    def append(self, mark: SegmentPosition, chunks: Sequence[bytearray]) -> SegmentPosition | None:
        """Write each table's new rows after `mark`, then the commit that makes them count.

        None if they do not fit. Without the commit, rows that were written count for nothing.
        """
        rows, crcs, commits = [*mark[0]], [*mark[1]], mark[2]
        if commits == self._most_commits:
            return None
        writes, total = [], 0
        for table in compress(_TABLE_NUMBERS, chunks):
            chunk, (size, base, end) = chunks[table], self._tables[table]
            offset = base + rows[table] * size
            rows[table] += len(chunk) // size
            if rows[table] > end:
                return None
            writes.append((bytes(chunk), offset))
            total += len(chunk)
            crcs[table] = crc32(chunk, crcs[table])
        body = _commit_body(*map(sub, rows, self._origin), *crcs)
        commit = body + crc32(body).to_bytes(4, "little")
        writes.append((commit, self._commits_offset + commits * len(commit)))

        def write() -> None:
            for data, offset in writes:
                write_at(self._fd, data, offset)

        self._run(write, total)
        return rows, crcs, commits + 1

    def rows_used(self, totals: Sequence[int], commits: int) -> dict[str, int]:
        return dict(zip(TABLES, map(sub, totals, self._origin), strict=True), commits=commits)

    def mark_followed(self) -> None:
        """Say that the next segment exists, so that a reader notices if that one is lost."""
        self._run(lambda: write_at(self._fd, b"\1", self._followed_offset), 0)

    def close(self) -> None:
        """A job for the runner, since a network file system writes back when a file is closed."""
        descriptor, self._fd = self._fd, -1
        if descriptor >= 0:
            os.close(descriptor)


def _lay_out(
    capacity: Mapping[str, int], origin: Sequence[int]
) -> tuple[FileImage, dict[str, int]]:
    image = FileImage()
    with new_file(image) as file:
        file.attrs["origin"] = np.array(origin, "<u8")
        offsets = {"followed": reserve(file, "followed", (1,), "u1").get_offset()}
        offsets |= {
            name: reserve(file, name, (capacity[name],), dtype).get_offset()
            for name, dtype in {**TABLES, "commits": COMMIT}.items()
        }
    return image, offsets
