"""Lays out an HDF5 file in memory, so that plain `pwrite` calls can write it.

libhdf5 never touches a file inside training, because it segfaults on a full disk and leaves a
file unreadable when it is killed between two writes.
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

PIECE_BYTES = 4 << 20


class FileImage(io.RawIOBase):
    """Stands in for a file, and remembers what libhdf5 would have written where."""

    pieces_written = 0  # of all images, so that another thread can tell a slow disk from a stall

    def __init__(self) -> None:
        self._writes: list[tuple[int, bytes]] = []
        self._size = self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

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
        """Write the file, with `contents` at their offsets. It appears whole, and stays open."""
        draft = path.with_suffix(".tmp")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        try:
            os.ftruncate(descriptor, self._size)
            for offset, data in [*self._writes, *contents]:
                for start in range(0, len(data), PIECE_BYTES):
                    piece = memoryview(data)[start : start + PIECE_BYTES]
                    write_at(descriptor, piece, offset + start)
                    FileImage.pieces_written += 1
            draft.rename(path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        return descriptor


@contextmanager
def new_file(target: Any) -> Iterator["h5py.File"]:
    """An HDF5 file of ours, in an `Image` or another file object."""
    import h5py

    with h5py.File(target, "w", libver=("v110", "v110")) as file:
        file.attrs["format"] = np.bytes_(FORMAT_NAME)
        file.attrs["version"] = np.uint32(FORMAT_VERSION)
        yield file


def reserve(file: "h5py.File", name: str, shape: Sequence[int], dtype: Any) -> "h5py.h5d.DatasetID":
    """A contiguous dataset whose bytes have a fixed place and are yet to be written.

    By the low-level calls, which are several times quicker and also reserve a scalar's place.
    """
    import h5py

    space = h5py.h5s.create_simple(tuple(shape))
    creation, link = _early_allocation()
    kind = _type_of(np.dtype(dtype))
    return h5py.h5d.create(file.id, name.encode(), kind, space, dcpl=creation, lcpl=link)


def label(dataset: "h5py.h5d.DatasetID", name: str, text: str) -> None:
    """Give it an attribute."""
    import h5py

    value = np.array(np.bytes_(text))
    scalar = h5py.h5s.create(h5py.h5s.SCALAR)
    h5py.h5a.create(dataset, name.encode(), _type_of(value.dtype), scalar).write(value)


@functools.cache
def _type_of(dtype: np.dtype) -> Any:
    import h5py

    return h5py.h5t.py_create(dtype, logical=True)


@functools.cache
def _early_allocation() -> tuple[Any, Any]:
    import h5py

    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    creation.set_obj_track_times(False)
    link = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5py.h5t.CSET_UTF8)
    return creation, link


def write_at(descriptor: int, data: Any, offset: int) -> None:
    while (written := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = memoryview(data)[written:], offset + written
