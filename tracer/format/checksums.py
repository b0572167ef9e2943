"""The checksums in a file of whole tensors. Files of early versions have none."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.hdf5.file_image import PIECE_BYTES, FileImage

# A dataset with one row for each of the others: its offset in the file, and its CRC-32.
CHECKSUMS = "checksums"


def checksum_rows(contents: Sequence[tuple[int, Any]]) -> bytes:
    """`contents` has each dataset's offset and bytes."""
    return np.array([(offset, _crc(data)) for offset, data in contents], "<u8").tobytes()


def _crc(data: Any) -> int:
    """Each piece counts as progress, or a snapshot of many gigabytes would look like a stall."""
    crc = 0
    for start in range(0, len(data), PIECE_BYTES):
        crc = zlib.crc32(memoryview(data)[start : start + PIECE_BYTES], crc)
        FileImage.pieces_written += 1
    return crc


def read_verified(file: Hdf5File, name: str) -> np.ndarray:
    """A whole dataset, flattened. `file` must have been opened with CHECKSUMS among its names."""
    values = file.read(name)
    if CHECKSUMS not in file.datasets or not values.size:
        return values
    rows = file.read(CHECKSUMS)
    checksums = dict(zip(rows[0::2].tolist(), rows[1::2].tolist(), strict=False))
    offset = file.dataset(name).place
    if not isinstance(offset, int) or checksums.get(offset) != zlib.crc32(values.view("u1").data):
        raise file.unreadable(f"'{name}' fails its checksum")
    return values
