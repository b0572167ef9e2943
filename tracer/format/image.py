"""Lays out an HDF5 file in memory, so that plain `pwrite` calls can write it.

libhdf5 never touches a file inside training, because it segfaults on a full disk and leaves a
file unreadable when it is killed between two writes.
"""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .schema import FORMAT_NAME, FORMAT_VERSION

if TYPE_CHECKING:
    import h5py


class Image(io.RawIOBase):
    """Stands in for a file, and remembers what libhdf5 would have written where."""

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

    def create(self, path: Path, contents: Sequence[tuple[int, Any]] = ()) -> int:
        """Write the file, with `contents` at their offsets. It appears whole, and stays open."""
        draft = path.with_suffix(".tmp")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            os.ftruncate(descriptor, self._size)
            for offset, data in [*self._writes, *contents]:
                write_at(descriptor, data, offset)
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


def reserve(file: "h5py.File", name: str, shape: Sequence[int], dtype: Any) -> "h5py.Dataset":
    """A contiguous dataset whose bytes have a fixed place and are yet to be written."""
    import h5py

    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return file.create_dataset(name, tuple(shape), dtype, dcpl=options, fill_time="never")


def write_at(descriptor: int, data: Any, offset: int) -> None:
    while (written := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = memoryview(data)[written:], offset + written
