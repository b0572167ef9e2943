"""Writes one segment: a preallocated HDF5 file that is filled with plain `pwrite` calls."""

import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .image import Image, new_file, reserve, write_at
from .schema import COMMIT, TABLES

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
        self._fd = image.create(path)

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
                write_at(self._fd, chunk, self._offsets[table] + rows[table] * _ROW_SIZES[table])
                rows[table] += len(chunk) // _ROW_SIZES[table]
                crcs[table] = zlib.crc32(chunk, crcs[table])
        body = _COMMIT_BODY.pack(*rows, *crcs)
        commit = body + zlib.crc32(body).to_bytes(4, "little")
        write_at(self._fd, commit, self._commits_offset + mark.commits * COMMIT.itemsize)
        return Mark(tuple(rows), tuple(crcs), mark.commits + 1)

    def close(self) -> None:
        os.close(self._fd)


def _lay_out(capacity: Mapping[str, int], origin: Sequence[int]) -> tuple[Image, dict[str, int]]:
    image = Image()
    with new_file(image) as file:
        file.attrs["origin"] = np.array(origin, "<u8")
        offsets = {
            name: reserve(file, name, (capacity[name],), dtype).id.get_offset()
            for name, dtype in {**TABLES, "commits": COMMIT}.items()
        }
    return image, offsets
