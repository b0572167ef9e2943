"""Reads and makes the compressed chunks in which a finished file stores its tables.

They are what HDF5's shuffle and gzip filters define, so plain h5py reads them too. Shuffling stores
the first byte of every row, then the second byte of every row, and so on. Each such run of bytes is
called a plane here. Unlike libhdf5, this code never inflates more than a chunk can hold.
"""

import os
import zlib
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.hdf5.metadata import DatasetMetadata

# HDF5's numbers for its filters.
DEFLATE = 1
SHUFFLE = 2
_ALLOWED_FILTERS: list[list[int]] = [[], [DEFLATE], [SHUFFLE], [SHUFFLE, DEFLATE]]

LARGEST_CHUNK = 16 << 20  # bytes; ours have a sixteenth of that
LARGEST_STORED_CHUNK = 2 * LARGEST_CHUNK  # compressing noise makes it a little larger

_ZLIB_HEADER = b"\x78\x01"
_EMPTY_LAST_BLOCK = b"\x03\x00"
# A plane that does not shrink below this share is not worth the time that inflating it takes.
_WORTHWHILE_RATIO = 0.9


class Chunks(NamedTuple):
    """Where the chunks of a table lie."""

    rows: int  # of each chunk
    filters: list[int]
    places: np.ndarray  # for each chunk: its offset, its size, and a mask of the filters left out

    @classmethod
    def checked(cls, name: str, metadata: DatasetMetadata, file_size: int) -> "Chunks":
        """Check what a file's headers claim about a table. Raise ValueError if it cannot be so."""
        rows = metadata["chunk_shape"][0]
        if metadata["filters"] not in _ALLOWED_FILTERS:
            raise ValueError(f"'{name}' has a filter other than shuffle and gzip")
        if len(metadata["shape"]) != 1 or not 0 < rows * metadata["itemsize"] <= LARGEST_CHUNK:
            raise ValueError(f"'{name}' has chunks of a shape that the format does not allow")
        if not _are_all_stored(metadata, file_size):
            raise ValueError(f"'{name}' declares more bytes than the file holds")
        places = np.array([chunk[1:] for chunk in metadata["chunks"]], "u8")
        return cls(rows, metadata["filters"], places)

    @property
    def stored_bytes(self) -> int:
        return int(self.places[:, 1].sum())

    def read(self, descriptor: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        """Return the table's rows from `start` up to `stop`."""
        first_chunk = start // self.rows
        places = self.places[first_chunk : _chunks_needed(stop, self.rows)].tolist()
        pieces = [self._read_chunk(descriptor, dtype.itemsize, *place) for place in places]
        data = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, "u1"), *pieces])
        first_row = first_chunk * self.rows
        return data.view(dtype)[start - first_row : stop - first_row]

    def _read_chunk(
        self, descriptor: int, itemsize: int, offset: int, size: int, skipped_mask: int
    ) -> np.ndarray:
        filters = [each for bit, each in enumerate(self.filters) if not skipped_mask & (1 << bit)]
        data = os.pread(descriptor, min(size, LARGEST_STORED_CHUNK), offset)
        if DEFLATE in filters:
            data = _inflate(data, self.rows * itemsize)
        if len(data) != self.rows * itemsize:
            raise ValueError("a chunk has the wrong size")
        return unshuffle(data, itemsize) if SHUFFLE in filters else np.frombuffer(data, "u1")


def unshuffle(data: bytes, itemsize: int) -> np.ndarray:
    """Turn a chunk's planes back into the bytes of its rows."""
    planes = np.frombuffer(data, "u1").reshape(itemsize, -1)
    return planes.T.copy().reshape(-1)


def compress_chunk(rows: np.ndarray) -> bytes:
    """Shuffle and deflate rows, so that they are several times quicker to read than libhdf5's.

    Most bytes of a fingerprint are noise. Those planes are stored as they are, inside the stream.
    """
    planes = np.ascontiguousarray(rows.view("u1").reshape(len(rows), -1).T)
    pieces = [_ZLIB_HEADER]
    for plane in planes:
        piece = _deflate_piece(plane, level=1)
        if len(piece) >= _WORTHWHILE_RATIO * len(plane):
            piece = _deflate_piece(plane, level=0)
        pieces.append(piece)
    pieces += [_EMPTY_LAST_BLOCK, zlib.adler32(planes.data).to_bytes(4, "big")]
    return b"".join(pieces)


def _chunks_needed(rows: int, rows_per_chunk: int) -> int:
    return (rows + rows_per_chunk - 1) // rows_per_chunk


def _are_all_stored(metadata: DatasetMetadata, file_size: int) -> bool:
    """Return whether every chunk is there, in order, and all fit into the file without overlap."""
    rows = metadata["chunk_shape"][0]
    if len(metadata["chunks"]) != _chunks_needed(metadata["shape"][0], rows):
        return False
    total = 0
    for number, (first_row, offset, size, _) in enumerate(metadata["chunks"]):
        if first_row != number * rows or offset + size > file_size:
            return False
        total += size
    return total <= file_size


def _inflate(chunk: bytes, size: int) -> bytes:
    """Inflate a chunk that should have `size` bytes, and stop soon after that many."""
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(chunk, size + 1)
    except zlib.error as error:
        raise ValueError(f"a chunk is damaged ({error})") from error
    if not stream.eof:
        raise ValueError("a chunk has the wrong size")
    return data


def _deflate_piece(plane: np.ndarray, level: int) -> bytes:
    """The piece ends on a whole byte and refers to nothing before it, so pieces can be joined."""
    stream = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return stream.compress(plane.data) + stream.flush(zlib.Z_SYNC_FLUSH)
