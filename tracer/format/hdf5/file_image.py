"""Lays out a new HDF5 file in memory, so that plain `pwrite` calls can write it.

libhdf5 never touches a file inside training, because it segfaults on a full disk and leaves a
file unreadable when it is killed between two writes. Instead it writes the headers into a
`FileImage`, and reserves a fixed place for each dataset. Segments, tensor files and capsules are
made this way.
"""

import functools
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ranktrace._tracer.format.filesystem.permissions import EVERYONE
from ranktrace._tracer.format.schema import FORMAT_NAME, FORMAT_VERSION

if TYPE_CHECKING:
    import h5py

PIECE_BYTES = 4 << 20  # large buffers are written in pieces, each of which counts as progress
LIBRARY_VERSIONS = ("v110", "v110")  # every libhdf5 writes the layout of HDF5 1.10
SIGNATURE = b"\x89HDF\r\n\x1a\n"  # with which every HDF5 file begins


class FileImage(io.RawIOBase):
    """Stands in for a file, and remembers what libhdf5 would have written where."""

    pieces_written = 0  # of all images, so that another thread can tell a slow disk from a stall

    def __init__(self) -> None:
        self._writes: list[tuple[int, bytes]] = []  # each with its offset
        self._size = 0
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = offset
        return offset

    def write(self, data: Any) -> int:
        self._writes.append((self._position, bytes(data)))
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        return 0

    def create(
        self, path: Path, contents: Sequence[tuple[int, Any]] = (), mode: int = EVERYONE
    ) -> int:
        """Write the real file, and return its open descriptor. It appears whole or not at all.

        `contents` has buffers to write besides the headers, each after its offset.
        """
        draft = path.with_suffix(".tmp")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        try:
            os.ftruncate(descriptor, self._size)
            _write_in_pieces(descriptor, [*self._writes, *contents])
            draft.rename(path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        return descriptor

    def fill(self, descriptor: int, contents: Sequence[tuple[int, Any]]) -> None:
        """Write into a file that others can see already. It gets its HDF5 signature last."""
        os.ftruncate(descriptor, self._size)
        headers = []
        for offset, data in self._writes:
            skipped = max(len(SIGNATURE) - offset, 0)
            headers.append((offset + skipped, data[skipped:]))
        _write_in_pieces(descriptor, [*headers, *contents, (0, SIGNATURE)])


def _write_in_pieces(descriptor: int, writes: Sequence[tuple[int, Any]]) -> None:
    for offset, data in writes:
        for start in range(0, len(data), PIECE_BYTES):
            write_at(descriptor, memoryview(data)[start : start + PIECE_BYTES], offset + start)
            FileImage.pieces_written += 1


@contextmanager
def new_file(target: Any) -> Iterator["h5py.File"]:
    """Start an HDF5 file with our format's attributes, in a `FileImage` or another file object."""
    import h5py

    with h5py.File(target, "w", libver=LIBRARY_VERSIONS) as file:
        file.attrs["format"] = np.bytes_(FORMAT_NAME)
        file.attrs["version"] = np.uint32(FORMAT_VERSION)
        yield file


def reserve(file: "h5py.File", name: str, shape: Sequence[int], dtype: Any) -> "h5py.h5d.DatasetID":
    """Create a contiguous dataset whose bytes have a fixed place and are yet to be written.

    This uses h5py's low-level calls, which are several times quicker and also reserve a scalar's
    place.
    """
    import h5py

    space = h5py.h5s.create_simple(tuple(shape))
    hdf5_type = _hdf5_type(np.dtype(dtype))
    return h5py.h5d.create(
        file.id, name.encode(), hdf5_type, space, dcpl=_dataset_options(), lcpl=_link_options()
    )


def set_text_attribute(dataset: "h5py.h5d.DatasetID", name: str, text: str) -> None:
    """Give a dataset from `reserve` an attribute."""
    import h5py

    value = np.array(np.bytes_(text))
    scalar = h5py.h5s.create(h5py.h5s.SCALAR)
    h5py.h5a.create(dataset, name.encode(), _hdf5_type(value.dtype), scalar).write(value)


def write_at(descriptor: int, data: Any, offset: int) -> None:
    """Write all of `data`, although one `pwrite` may take only a part."""
    written = os.pwrite(descriptor, data, offset)
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


@functools.cache
def _hdf5_type(dtype: np.dtype) -> Any:
    import h5py

    return h5py.h5t.py_create(dtype, logical=True)


@functools.cache
def _dataset_options() -> Any:
    """Allocate a dataset's place at once, and write nothing there."""
    import h5py

    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    options.set_obj_track_times(False)
    return options


@functools.cache
def _link_options() -> Any:
    import h5py

    options = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    options.set_create_intermediate_group(True)
    options.set_char_encoding(h5py.h5t.CSET_UTF8)
    return options
