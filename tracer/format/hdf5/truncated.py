"""Finds what is left of a table in a file that lacks its end, as after an interrupted copy."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.hdf5.chunks import (
    DEFLATE,
    LARGEST_CHUNK,
    LARGEST_STORED_CHUNK,
    SHUFFLE,
    unshuffle,
)
from ranktrace._tracer.format.hdf5.metadata import DatasetMetadata

_BYTES_BEFORE_THE_SKETCH = FINGERPRINT.itemsize - FINGERPRINT["sketch"].itemsize


class RemainingRows(NamedTuple):
    """The rows of a table that precede the end of its file."""

    intact: DatasetMetadata  # describes the rows that are stored whole, as if they were all
    recovered: np.ndarray  # the rows after those, from the chunk in which the file ends


def remaining_rows(
    path: Path, file_size: int, metadata: DatasetMetadata, dtype: np.dtype
) -> RemainingRows:
    """Return what is left of the table that `metadata` describes."""
    length = metadata["shape"][0]
    intact = metadata.copy()
    recovered = np.empty(0, dtype)
    if "chunks" not in metadata:
        stored_bytes = max(file_size - (metadata["offset"] or file_size), 0)
        intact["shape"] = [min(length, stored_bytes // dtype.itemsize)]
        return RemainingRows(intact, recovered)

    chunk_rows = metadata["chunk_shape"][0]
    intact["chunks"] = []
    for chunk in metadata["chunks"]:
        first_row, offset, size, skipped_mask = chunk
        if offset + size <= file_size:
            intact["chunks"].append(chunk)
            continue
        if offset < file_size and not skipped_mask and metadata["filters"] == [SHUFFLE, DEFLATE]:
            recovered = _rows_of_cut_chunk(path, offset, chunk_rows, dtype)
            recovered = recovered[: max(length - first_row, 0)]
        break
    intact["shape"] = [min(length, chunk_rows * len(intact["chunks"]))]
    return RemainingRows(intact, recovered)


def _rows_of_cut_chunk(path: Path, offset: int, rows: int, dtype: np.dtype) -> np.ndarray:
    """Recover what can be used of a chunk that lacks its end.

    A chunk holds the first byte of every row, then the second, and so on. So a cut takes the last
    columns of all its rows. Only single bytes are of use then, and fingerprints without sketches.
    """
    size = rows * dtype.itemsize
    if not 0 < size <= LARGEST_CHUNK:
        return np.empty(0, dtype)
    with path.open("rb") as stream:
        stream.seek(offset)
        stored = stream.read(LARGEST_STORED_CHUNK)
    try:
        data = zlib.decompressobj().decompress(stored, size)
    except zlib.error as error:
        raise ValueError(f"a chunk is damaged ({error})") from error

    if dtype.itemsize == 1:
        return np.frombuffer(data, dtype)
    if dtype != FINGERPRINT or len(data) < rows * _BYTES_BEFORE_THE_SKETCH:
        return np.empty(0, dtype)
    fingerprints = unshuffle(data.ljust(size, b"\0"), dtype.itemsize).view(dtype)
    if len(data) < size:
        fingerprints["sketch"] = np.nan  # as for a dtype that has none
    return fingerprints
