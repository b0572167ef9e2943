"""Writes one segment: an HDF5 file of fixed size that is filled with plain `pwrite` calls.

Each append writes the new rows of all tables, and then one row of the table `commits` with their
counts and checksums. A reader trusts only what a commit covers, so a kill at any moment loses the
last append at most. reading/commits.py is the other side.
"""

import os
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import sub
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np

from ranktrace._tracer.format.hdf5.file_image import FileImage, new_file, reserve, write_at
from ranktrace._tracer.format.schema import COMMIT, TABLES

_TABLE_NUMBERS = range(len(TABLES))
_pack_commit_body = struct.Struct(f"<{2 * len(TABLES)}I").pack

# How far a segment is filled: each table's rows, with those of earlier segments; each table's
# running checksum; and the number of commits. It is a plain tuple, because one is made for every
# event and a NamedTuple is slower to construct.
SegmentPosition = tuple[Sequence[int], Sequence[int], int]

# Runs the jobs that touch the file system, in order. It is also told how many bytes each holds.
Runner = Callable[[Callable[[], object], int], None]


def run_now(job: Callable[[], object], _size: int) -> None:
    """The `Runner` that does each job at once, on the caller's thread."""
    job()


def start_position(origin: Sequence[int]) -> SegmentPosition:
    """Return the position in a new segment, when earlier ones hold `origin` rows of each table."""
    return origin, (0,) * len(TABLES), 0


class _TablePlace(NamedTuple):
    """Where one table's rows go in a segment. Rows are numbered across all segments."""

    row_size: int
    row_zero_offset: int  # where row 0 would lie, if the segment began with it
    row_limit: int  # the first row that does not fit


class Segment:
    """An open segment. The caller keeps its position, so that a failed append changes nothing."""

    def __init__(
        self, path: Path, capacity: Mapping[str, int], origin: Sequence[int], run: Runner = run_now
    ) -> None:
        """`origin` is the number of rows that each table has in earlier segments."""
        image, offsets = _lay_out(capacity, origin)
        self._origin = origin
        self._most_commits = capacity["commits"]
        self._tables: list[_TablePlace] = []
        for (name, dtype), first_row in zip(TABLES.items(), origin, strict=True):
            row_zero_offset = offsets[name] - first_row * dtype.itemsize
            row_limit = first_row + capacity[name]
            self._tables.append(_TablePlace(dtype.itemsize, row_zero_offset, row_limit))
        self._commits_offset = offsets["commits"]
        self._followed_offset = offsets["followed"]
        self._run = run
        self._descriptor = -1

        def create() -> None:
            self._descriptor = image.create(path)

        run(create, 0)

    def append(
        self, position: SegmentPosition, new_rows: Sequence[bytearray]
    ) -> SegmentPosition | None:
        """Write each table's new rows after `position`, and then the commit that makes them count.

        Return the new position, or None if the rows do not fit. Then nothing is written.
        """
        old_rows, old_crcs, commits = position
        if commits == self._most_commits:
            return None
        rows = [*old_rows]
        crcs = [*old_crcs]
        writes = []
        total_bytes = 0
        for table in compress(_TABLE_NUMBERS, new_rows):  # the tables that have new rows
            data = new_rows[table]
            place = self._tables[table]
            offset = place.row_zero_offset + rows[table] * place.row_size
            rows[table] += len(data) // place.row_size
            if rows[table] > place.row_limit:
                return None
            writes.append((bytes(data), offset))
            total_bytes += len(data)
            crcs[table] = crc32(data, crcs[table])
        body = _pack_commit_body(*map(sub, rows, self._origin), *crcs)
        commit = body + crc32(body).to_bytes(4, "little")
        writes.append((commit, self._commits_offset + commits * len(commit)))

        def write() -> None:
            for data, offset in writes:
                write_at(self._descriptor, data, offset)

        self._run(write, total_bytes)
        return rows, crcs, commits + 1

    def rows_used(self, totals: Sequence[int], commits: int) -> dict[str, int]:
        """Return the rows of each table in this segment, given those in all segments."""
        return dict(zip(TABLES, map(sub, totals, self._origin), strict=True), commits=commits)

    def mark_followed(self) -> None:
        """Say that the next segment exists, so that a reader notices if that one is lost."""
        self._run(lambda: write_at(self._descriptor, b"\1", self._followed_offset), 0)

    def close(self) -> None:
        """Close the file. Give this to the runner, since a network file system writes back then."""
        descriptor = self._descriptor
        self._descriptor = -1
        if descriptor >= 0:
            os.close(descriptor)


def _lay_out(
    capacity: Mapping[str, int], origin: Sequence[int]
) -> tuple[FileImage, dict[str, int]]:
    """Return the headers of a new segment, and the offset of each dataset."""
    image = FileImage()
    with new_file(image) as file:
        file.attrs["origin"] = np.array(origin, "<u8")
        offsets = {"followed": reserve(file, "followed", (1,), "u1").get_offset()}
        for name, dtype in {**TABLES, "commits": COMMIT}.items():
            offsets[name] = reserve(file, name, (capacity[name],), dtype).get_offset()
    return image, offsets
