"""What is left of a table in a file that lacks its end, as after an interrupted copy."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ranktrace._tracer.format.fingerprint import FINGERPRINT

_SHUFFLE_AND_DEFLATE = [2, 1]  # HDF5's numbers for them
_LARGEST_CHUNK = 16 << 20
_BYTES_BEFORE_THE_SKETCH = FINGERPRINT.itemsize - FINGERPRINT["sketch"].itemsize


def rows_left(
    path: Path, size: int, facts: dict[str, Any], dtype: np.dtype
) -> tuple[dict[str, Any], np.ndarray]:
    """`facts` as locating.py gives them, for the rows that are stored whole.

    Also returns the rows that follow those, from the chunk in which the file ends.
    """
    length, nothing = facts["shape"][0], np.empty(0, dtype)
    if "chunks" not in facts:
        room = max(size - (facts["offset"] or size), 0)
        return facts | {"shape": [min(length, room // dtype.itemsize)]}, nothing

    whole, rest, rows = [], nothing, facts["chunk"][0]
    for first, offset, stored, mask in facts["chunks"]:
        if offset + stored > size:
            if offset < size and not mask and facts["filters"] == _SHUFFLE_AND_DEFLATE:
                rest = _rows_of_cut_chunk(path, offset, rows, dtype)[: max(length - first, 0)]
            break
        whole.append((first, offset, stored, mask))
    return facts | {"shape": [min(length, rows * len(whole))], "chunks": whole}, rest


def _rows_of_cut_chunk(path: Path, offset: int, rows: int, dtype: np.dtype) -> np.ndarray:
    """A chunk holds the first byte of every row, then the second, and so on.

    So a cut takes the last columns of all its rows. Only bytes and fingerprints are of use then.
    """
    size, data = rows * dtype.itemsize, b""
    if 0 < size <= _LARGEST_CHUNK:
        with path.open("rb") as stream:
            stream.seek(offset)
            try:
                data = zlib.decompressobj().decompress(stream.read(2 * _LARGEST_CHUNK), size)
            except zlib.error as error:
                raise ValueError(f"a chunk is damaged ({error})") from error
    if dtype.itemsize == 1:
        return np.frombuffer(data, dtype)
    if dtype != FINGERPRINT or not data or len(data) < rows * _BYTES_BEFORE_THE_SKETCH:
        return np.empty(0, dtype)
    columns = np.frombuffer(data.ljust(size, b"\0"), "u1").reshape(dtype.itemsize, rows)
    fingerprints = columns.T.copy().reshape(-1).view(dtype)
    if len(data) < size:
        fingerprints["sketch"] = np.nan  # as for a dtype that has none
    return fingerprints
