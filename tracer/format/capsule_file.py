"""Writes and reads the file of a capsule, which docs/capsule.md describes.

Capsules come from strangers, and libhdf5 can crash on a damaged file. So a seal in HDF5's user
block holds a checksum of all other bytes, and is checked before libhdf5 sees any of them.
"""

import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.hdf5.file_image import LIBRARY_VERSIONS, FileImage, reserve, write_at
from ranktrace._tracer.format.hdf5.metadata import plain_dataset

if TYPE_CHECKING:
    import h5py

CAPSULE_VERSION = 1
LARGEST_INDEX = 1 << 30  # bytes, which are parsed at once

_MAGIC = b"ranktrace capsule\n\0\0"
_SEAL = struct.Struct("<20sIQI")  # magic, version, the file's size, CRC-32 of what follows
_USER_BLOCK = 512  # the bytes at the start of the file that libhdf5 leaves to us
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_READ_BYTES = 1 << 22  # at a time, for the checksum
_DATASETS = {"index": np.dtype("u1"), "fingerprints": FINGERPRINT, "data": np.dtype("u1")}


class DamagedCapsule(TraceError):
    """A capsule's file is not as it was saved, or never was one."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is not a valid capsule: {cause}")


def is_capsule(path: Path) -> bool:
    """Return whether a file begins like a capsule. A damaged seal counts, and is refused later."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_USER_BLOCK + len(_HDF5_SIGNATURE))
    except OSError:
        return False
    return head.startswith(_MAGIC) or head[_USER_BLOCK:] == _HDF5_SIGNATURE


def write_capsule(path: Path, index: bytes, fingerprints: np.ndarray, data: Sequence[Any]) -> None:
    """Write and seal a capsule. `data` holds buffers of bytes, which are laid end to end."""
    import h5py

    buffers_by_dataset = {"index": [index], "fingerprints": [fingerprints.tobytes()], "data": data}
    image = FileImage()
    contents = []
    with h5py.File(image, "w", libver=LIBRARY_VERSIONS, userblock_size=_USER_BLOCK) as file:
        file.attrs["format"] = np.bytes_("ranktrace capsule")
        file.attrs["version"] = np.uint32(CAPSULE_VERSION)
        for name, buffers in buffers_by_dataset.items():
            length = sum(map(len, buffers)) // _DATASETS[name].itemsize
            offset = reserve(file, name, (length,), _DATASETS[name]).get_offset()
            for buffer in filter(len, buffers):
                contents.append((offset, buffer))
                offset += len(buffer)
    os.close(image.create(path, contents, OWNER))
    seal(path)


def seal(path: Path) -> None:
    """Write a capsule's seal, for the bytes that the file has now."""
    with path.open("r+b") as file:
        size = os.fstat(file.fileno()).st_size
        write_at(file.fileno(), _SEAL.pack(_MAGIC, CAPSULE_VERSION, size, _checksum(file)), 0)


class _DatasetExtent(NamedTuple):
    """Where a dataset lies in the file, in bytes."""

    offset: int
    size: int


class CapsuleFile:
    """An open capsule. Its datasets are plain runs of bytes, which libhdf5 only locates."""

    def __init__(self, path: Path, file: BufferedReader) -> None:
        import h5py

        self.path = path
        self._file = file
        file_size = _check_seal(path, file)
        try:
            with h5py.File(file, "r") as hdf5:
                self._extents = {name: _extent_of(hdf5, name, file_size) for name in _DATASETS}
        except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
            raise DamagedCapsule(path, str(error).partition("\n")[0]) from error
        if self.size("index") > LARGEST_INDEX:
            raise DamagedCapsule(path, "its index is too large")

    def size(self, dataset: str) -> int:
        """Return a dataset's size in bytes."""
        return self._extents[dataset].size

    def read(self, dataset: str, start: int = 0, size: int | None = None) -> bytearray:
        """Return `size` bytes of a dataset from `start` on, or else all of it."""
        extent = self._extents[dataset]
        if size is None:
            size = extent.size
        if not 0 <= start <= start + size <= extent.size:
            raise DamagedCapsule(self.path, f"it refers to bytes that '{dataset}' lacks")
        buffer = bytearray(size)
        self._file.seek(extent.offset + start)
        if self._file.readinto(buffer) != size:
            raise DamagedCapsule(self.path, "it was cut short while it was being read")
        return buffer

    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self.read("fingerprints"), FINGERPRINT)


@contextmanager
def open_capsule(path: Path) -> Iterator[CapsuleFile]:
    """Open a capsule. Do so in a process that may crash: a crafted file can carry a good seal."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield CapsuleFile(path, file)


def _checksum(file: BinaryIO) -> int:
    file.seek(_SEAL.size)
    checksum = 0
    while piece := file.read(_READ_BYTES):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _check_seal(path: Path, file: BinaryIO) -> int:
    """Raise unless the file is as it was sealed. Return its size."""
    head = file.read(_SEAL.size)
    if len(head) < _SEAL.size or not head.startswith(_MAGIC):
        raise DamagedCapsule(path, "it does not begin as one does")
    _, version, sealed_size, checksum = _SEAL.unpack(head)
    if version != CAPSULE_VERSION:
        raise TraceError(
            f"{path} is a capsule of version {version}, and this ranktrace reads "
            f"version {CAPSULE_VERSION}; upgrade ranktrace"
        )
    size = os.fstat(file.fileno()).st_size
    if size < sealed_size:
        raise DamagedCapsule(path, f"it is cut short, to {size:,} of its {sealed_size:,} bytes")
    if size != sealed_size or _checksum(file) != checksum:
        raise DamagedCapsule(path, "it fails its checksum, so it has changed since it was saved")
    return size


def _extent_of(file: "h5py.File", name: str, file_size: int) -> _DatasetExtent:
    dataset = plain_dataset(file, name)
    if dataset.ndim != 1 or dataset.dtype != _DATASETS[name] or dataset.chunks:
        raise ValueError(f"'{name}' is not the dataset that the format prescribes")
    size = dataset.shape[0] * _DATASETS[name].itemsize
    if not size:
        return _DatasetExtent(0, 0)
    offset = dataset.id.get_offset()
    # Behind a user block, libhdf5 gives an offset even for a dataset that was never written.
    if offset is None or dataset.id.get_storage_size() != size or offset + size > file_size:
        raise ValueError(f"'{name}' declares more bytes than the file holds")
    return _DatasetExtent(offset, size)
