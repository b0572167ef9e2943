"""Chunks as HDF5's shuffle and gzip filters make them, but several times quicker to read."""

import os
import zlib
from typing import Any, NamedTuple

import numpy as np

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for them
_LARGEST_CHUNK = 16 << 20  # bytes; ours have a sixteenth of that
_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_WORTH_INFLATING = 0.9


class Chunks(NamedTuple):
    """Where the chunks of a table lie."""

    rows: int  # of each
    filters: list[int]
    places: np.ndarray  # offsets, sizes, and masks of the filters that were left out

    @classmethod
    def checked(cls, name: str, facts: dict[str, Any], file_size: int) -> "Chunks":
        """From what locating.py says of a dataset."""
        rows, filters, found = facts["chunk"][0], facts["filters"], facts["chunks"]
        if filters not in ([], [_DEFLATE], [_SHUFFLE], [_SHUFFLE, _DEFLATE]):
            raise ValueError(f"'{name}' has a filter other than shuffle and gzip")
        if len(facts["shape"]) != 1 or not 0 < rows * facts["itemsize"] <= _LARGEST_CHUNK:
            raise ValueError(f"'{name}' has chunks of a shape that the format does not allow")
        is_whole = len(found) == -(-facts["shape"][0] // rows) and all(
            first == number * rows and offset + size <= file_size
            for number, (first, offset, size, _) in enumerate(found)
        )
        if not is_whole or sum(size for _, _, size, _ in found) > file_size:
            raise ValueError(f"'{name}' declares more bytes than the file holds")
        return cls(rows, filters, np.array([place for _, *place in found], "u8"))

    @property
    def stored_bytes(self) -> int:
        return int(self.places[:, 1].sum())

    def read(self, descriptor: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        first = start // self.rows
        places = self.places[first : -(-stop // self.rows)].tolist()
        pieces = [self._chunk(descriptor, dtype.itemsize, *place) for place in places]
        data = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, "u1"), *pieces])
        return data.view(dtype)[start - first * self.rows : stop - first * self.rows]

    def _chunk(
        self, descriptor: int, itemsize: int, offset: int, size: int, mask: int
    ) -> np.ndarray:
        filters = [each for bit, each in enumerate(self.filters) if not mask >> bit & 1]
        data = os.pread(descriptor, min(size, 2 * _LARGEST_CHUNK), offset)
        if _DEFLATE in filters:
            data = _inflated(data, self.rows * itemsize)
        if len(data) != self.rows * itemsize:
            raise ValueError("a chunk has the wrong size")
        flat = np.frombuffer(data, "u1")
        return flat.reshape(itemsize, -1).T.copy().reshape(-1) if _SHUFFLE in filters else flat


def packed(rows: np.ndarray) -> bytes:
    """Most bytes of a fingerprint are noise. Those are stored as they are, inside the stream."""
    planes = np.ascontiguousarray(rows.view("u1").reshape(len(rows), -1).T)
    pieces = []
    for plane in planes:
        piece = _deflated(plane, level=1)
        pieces.append(piece if len(piece) < _WORTH_INFLATING * len(plane) else _deflated(plane, 0))
    return b"".join([_HEADER, *pieces, _LAST_BLOCK, zlib.adler32(planes.data).to_bytes(4, "big")])


def _inflated(chunk: bytes, size: int) -> bytes:
    """Unlike libhdf5, it stops soon after `size` bytes."""
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(chunk, size + 1)
    except zlib.error as error:
        raise ValueError(f"a chunk is damaged ({error})") from error
    if not stream.eof:
        raise ValueError("a chunk has the wrong size")
    return data


def _deflated(plane: np.ndarray, level: int) -> bytes:
    """Ends on a whole byte and refers to nothing before it, so that such pieces can be joined."""
    stream = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return stream.compress(plane.data) + stream.flush(zlib.Z_SYNC_FLUSH)
