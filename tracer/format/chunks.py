"""Chunks as HDF5's shuffle and gzip filters make them, but several times quicker to read."""

import zlib

import numpy as np

_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_WORTH_INFLATING = 0.9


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
    return np.ascontiguousarray(planes.T).reshape(-1).view(dtype)


def _deflated(plane: np.ndarray, level: int) -> bytes:
    """Ends on a whole byte and refers to nothing before it, so that such pieces can be joined."""
    stream = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return stream.compress(plane.data) + stream.flush(zlib.Z_SYNC_FLUSH)
