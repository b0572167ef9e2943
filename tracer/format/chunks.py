"""Chunks as HDF5's shuffle and gzip filters make them, but several times quicker to read."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import h5py

_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_WORTH_INFLATING = 0.9
_OVERHEAD = 64  # bytes, of a stream that holds next to nothing


class Chunks(NamedTuple):
    """Where a table's chunks lie. Opening the file for each would take as long as reading it."""

    dtype: np.dtype
    rows: int  # of each
    places: np.ndarray  # offsets and sizes

    def read(self, path: Path, start: int) -> np.ndarray:
        offset, size = self.places[start // self.rows].tolist()
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            return unpacked(file.read(size), self.dtype, self.rows)


def chunks_of(table: "h5py.Dataset", dtype: np.dtype, rows: int) -> Chunks | None:
    """None unless it is stored as we write it, in chunks of that many rows or in one."""
    import h5py

    rows, settings = min(rows, len(table)), table.id.get_create_plist()
    filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
    is_packed = filters == [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]
    if not (is_packed and table.chunks == (rows,) and hasattr(table.id, "chunk_iter")):
        return None
    found: list[h5py.h5d.StoreInfo] = []
    table.id.chunk_iter(found.append)
    largest = 2 * rows * dtype.itemsize + _OVERHEAD
    places = [
        (chunk.byte_offset, chunk.size)
        for number, chunk in enumerate(found)
        if chunk.chunk_offset == (number * rows,) and not chunk.filter_mask and chunk.size < largest
    ]
    is_whole = len(places) == len(found) == -(-len(table) // rows)
    return Chunks(dtype, rows, np.array(places, "u8")) if is_whole else None


def packed(rows: np.ndarray) -> bytes:
    """Most bytes of a fingerprint are noise. Those are stored as they are, inside the stream."""
    planes = np.ascontiguousarray(rows.view("u1").reshape(len(rows), -1).T)
    pieces = []
    for plane in planes:
        piece = _deflated(plane, level=1)
        pieces.append(piece if len(piece) < _WORTH_INFLATING * len(plane) else _deflated(plane, 0))
    return b"".join([_HEADER, *pieces, _LAST_BLOCK, zlib.adler32(planes.data).to_bytes(4, "big")])


def unpacked(chunk: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    """Of any such chunk. Unlike libhdf5, it inflates no more than the rows can hold."""
    stream, size = zlib.decompressobj(), count * dtype.itemsize
    try:
        data = stream.decompress(chunk, size + 1)
    except zlib.error as error:
        raise ValueError(f"a chunk is damaged ({error})") from error
    if len(data) != size or not stream.eof:
        raise ValueError("a chunk has the wrong size")
    planes = np.frombuffer(data, "u1").reshape(dtype.itemsize, count)
    return planes.T.copy().reshape(-1).view(dtype)


def _deflated(plane: np.ndarray, level: int) -> bytes:
    """Ends on a whole byte and refers to nothing before it, so that such pieces can be joined."""
    stream = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return stream.compress(plane.data) + stream.flush(zlib.Z_SYNC_FLUSH)
