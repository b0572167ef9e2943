"""The file of a capsule. docs/capsule.md describes it.

Capsules come from strangers, and libhdf5 can crash on a damaged file. So a seal in HDF5's user
block vouches for all other bytes, and is checked before libhdf5 sees any.
"""

import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.hdf5.file_image import FileImage, reserve, write_at
from ranktrace._tracer.format.hdf5.metadata import plain_dataset

if TYPE_CHECKING:
    import h5py

CAPSULE_VERSION = 1
LARGEST_INDEX = 1 << 30

_MAGIC = b"ranktrace capsule\n\0\0"
_SEAL = struct.Struct("<20sIQI")  # magic, version, the file's size, CRC-32 of what follows
_USER_BLOCK = 512
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHUNK = 1 << 22
_DATASETS = {"index": np.dtype("u1"), "fingerprints": FINGERPRINT, "data": np.dtype("u1")}


class DamagedCapsule(TraceError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is not a valid capsule: {cause}")


def is_capsule(path: Path) -> bool:
    """By its first bytes alone. One whose seal is spoilt counts too, and is refused later."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_USER_BLOCK + len(_HDF5_SIGNATURE))
    except OSError:
        return False
    return head.startswith(_MAGIC) or head[_USER_BLOCK:] == _HDF5_SIGNATURE


def write_capsule(path: Path, index: bytes, fingerprints: np.ndarray, data: Sequence[Any]) -> None:
    """`data` holds buffers of bytes, which are laid end to end."""
    import h5py

    parts = {"index": [index], "fingerprints": [fingerprints.tobytes()], "data": data}
    image, contents = FileImage(), []
    with h5py.File(image, "w", libver=("v110", "v110"), userblock_size=_USER_BLOCK) as file:
        file.attrs["format"] = np.bytes_("ranktrace capsule")
        file.attrs["version"] = np.uint32(CAPSULE_VERSION)
        for name, buffers in parts.items():
            length = sum(map(len, buffers)) // _DATASETS[name].itemsize
            offset = reserve(file, name, (length,), _DATASETS[name]).get_offset()
            for buffer in filter(len, buffers):
                contents.append((offset, buffer))
                offset += len(buffer)
    os.close(image.create(path, contents, OWNER))
    seal(path)


def seal(path: Path) -> None:
    with path.open("r+b") as file:
        size = os.fstat(file.fileno()).st_size
        write_at(file.fileno(), _SEAL.pack(_MAGIC, CAPSULE_VERSION, size, _checksum(file)), 0)


class CapsuleFile:
    """Its datasets are plain runs of bytes, so libhdf5 is only asked where they lie."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        import h5py

        self.path, self._file = path, file
        size = _check_seal(path, file)
        try:
            with h5py.File(file, "r") as hdf5:
                self._places = {name: _place(hdf5, name, size) for name in _DATASETS}
        except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
            raise DamagedCapsule(path, str(error).partition("\n")[0]) from error
        if self.size("index") > LARGEST_INDEX:
            raise DamagedCapsule(path, "its index is too large")

    def size(self, dataset: str) -> int:
        """In bytes."""
        return self._places[dataset][1]

    def read(self, dataset: str, start: int = 0, size: int | None = None) -> bytearray:
        offset, whole = self._places[dataset]
        size = whole if size is None else size
        if not 0 <= start <= start + size <= whole:
            raise DamagedCapsule(self.path, f"it refers to bytes that '{dataset}' lacks")
        buffer = bytearray(size)
        self._file.seek(offset + start)
        if self._file.readinto(buffer) != size:  # type: ignore[attr-defined]
            raise DamagedCapsule(self.path, "it was cut short while it was being read")
        return buffer

    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self.read("fingerprints"), FINGERPRINT)


@contextmanager
def open_capsule(path: Path) -> Iterator[CapsuleFile]:
    """For a process that may crash: a crafted file can carry a good seal."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield CapsuleFile(path, file)


def _checksum(file: BinaryIO) -> int:
    file.seek(_SEAL.size)
    checksum = 0
    while chunk := file.read(_CHUNK):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _check_seal(path: Path, file: BinaryIO) -> int:
    """Return the file's size."""
    head, actual = file.read(_SEAL.size), os.fstat(file.fileno()).st_size
    if len(head) < _SEAL.size or not head.startswith(_MAGIC):
        raise DamagedCapsule(path, "it does not begin as one does")
    _, version, size, checksum = _SEAL.unpack(head)
    if version != CAPSULE_VERSION:
        raise TraceError(
            f"{path} is a capsule of version {version}, and this ranktrace reads "
            f"version {CAPSULE_VERSION}; upgrade ranktrace"
        )
    if actual < size:
        raise DamagedCapsule(path, f"it is cut short, to {actual:,} of its {size:,} bytes")
    if actual != size or _checksum(file) != checksum:
        raise DamagedCapsule(path, "it fails its checksum, so it has changed since it was saved")
    return actual


def _place(file: "h5py.File", name: str, file_size: int) -> tuple[int, int]:
    """Offset and size, in bytes."""
    dataset = plain_dataset(file, name)
    if dataset.ndim != 1 or dataset.dtype != _DATASETS[name] or dataset.chunks:
        raise ValueError(f"'{name}' is not the dataset that the format prescribes")
    if not (size := dataset.shape[0] * _DATASETS[name].itemsize):
        return 0, 0
    offset = dataset.id.get_offset()
    # Behind a user block, libhdf5 gives an offset even for a dataset that was never written.
    if offset is None or dataset.id.get_storage_size() != size or offset + size > file_size:
        raise ValueError(f"'{name}' declares more bytes than the file holds")
    return offset, size
