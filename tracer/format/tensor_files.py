"""Writes and reads the files of whole tensors: kept ones, snapshots, and a failure's black box.

Such a file has one dataset for each tensor, a dataset `index` with JSON that describes them, and a
dataset `checksums`. docs/format.md gives the index's keys. A snapshot's large tensors lie in
`shared_files` of the same form, which its index names.
"""

import functools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.dtypes import storage_dtype
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.hdf5.file_image import (
    PIECE_BYTES,
    FileImage,
    new_file,
    reserve,
    set_text_attribute,
)
from ranktrace._tracer.format.reading.validation import is_valid
from ranktrace._tracer.format.run_folder import SHARED
from ranktrace._tracer.format.shared_files import find_shared_file
from ranktrace._tracer.format.writing.writer import to_json

# A replay really runs the steps before this one, in which DDP settles its buckets.
FIRST_USABLE_SNAPSHOT = 3

_INDEX = "index"
# One row for each other dataset: its offset in the file, and its CRC-32. Release 0.1.0 wrote none.
_CHECKSUMS = "checksums"
_LARGEST_INDEX = 256 << 20  # bytes, which are parsed at once
# A slash in a dataset's name would make a group, and a lone dot is HDF5's own.
_NEEDS_ESCAPE = re.compile(r"[%/\0\ud800-\udfff]|^\.$")
_FILE_NAME = re.compile(
    r"(?P<purpose>kept|snapshot|blackbox|mark)-(?P<step>[0-9]+)(?:-[0-9]+)?\.h5"
)


class TensorFilePurpose(StrEnum):
    """Why tensors were stored whole. The value begins the file's name."""

    KEPT = "kept"
    SNAPSHOT = "snapshot"
    BLACK_BOX = "blackbox"
    CHECKPOINT_MARK = "mark"  # see checkpoint_marks.py


class TensorFileEntry(NamedTuple):
    """A tensor that is to be written."""

    path: str  # of its dataset
    layout: dict[str, Any]


class TensorFile(NamedTuple):
    """One file of whole tensors. Nothing is read until a method is called."""

    path: Path
    purpose: TensorFilePurpose
    step: int  # as the recorder predicted it

    def read_index(self) -> Any:
        """Return the JSON that describes the file's tensors."""
        file = self._open({_INDEX: np.dtype("u1")})
        if file.dataset(_INDEX).shape[0] > _LARGEST_INDEX:
            raise file.unreadable("its index is too large")
        try:
            index = json.loads(_read_verified(file, _INDEX).tobytes())
        except (ValueError, RecursionError) as error:
            raise file.unreadable("its index is not JSON") from error
        if not is_valid(index, f"{self.purpose} index", self.path):
            raise file.unreadable("its index is not as the format prescribes")
        return index

    def load(self, dataset: str) -> np.ndarray:
        """Return a tensor. A dtype that NumPy lacks comes as unsigned integers of the same bits."""
        holder = self
        if self.purpose == TensorFilePurpose.SNAPSHOT:
            name = _shared_names(self, _version_of(self.path)).get(dataset)
            if name is not None:
                holder = self._replace(path=find_shared_file(self.path, name))
        file = holder._open({dataset: None})
        return _read_verified(file, dataset).reshape(file.dataset(dataset).shape)

    def shared_files(self) -> list[Path]:
        """Return the shared files that a snapshot needs, or raise `Unreadable` if it lacks one."""
        return [find_shared_file(self.path, name) for name in self._shared_datasets()]

    def verify(self) -> None:
        """Read all that the file holds or needs, and raise `Unreadable` if a part is damaged."""
        shared = self._shared_datasets()
        for path in self.shared_files():
            _verify_shared_file(path, _version_of(path), tuple(shared[path.name]))
        file = self._open(None)
        for name in file.datasets.keys() - {_CHECKSUMS}:
            _read_verified(file, name)

    def copy_shared_files(self, run: Path) -> None:
        """Give another run the shared files that a copy of this snapshot needs there."""
        for source in self.shared_files():
            target = run / SHARED / source.name
            if target.exists():
                continue
            target.parent.mkdir(exist_ok=True)
            try:
                os.link(source, target)
            except OSError:  # it is on another disk, or there are no hard links
                target.touch(OWNER)
                shutil.copyfile(source, target)

    def copy_to(self, folder: Path, shift: int, index: Any = None) -> None:
        """Copy the file for a trace whose events have sequence numbers higher by `shift`.

        With `index`, the copy gets that index in place of its own.
        """
        index = index or self.read_index()
        for described in (index, *index.get("tensors", ())):
            if "event" in described:
                described["event"] += shift
        file = self._open(None)
        tensors = []
        for name, dataset in file.datasets.items():
            if dataset.label:  # which the index and the checksums lack
                entry = TensorFileEntry(name, {"shape": dataset.shape, "dtype": dataset.label})
                tensors.append((entry, _read_verified(file, name).tobytes()))
        write_tensor_file(folder, self.purpose, self.step, index, tensors)

    def _shared_datasets(self) -> dict[str, list[str]]:
        index = self.read_index()
        return dict(index.get("shared", {})) if self.purpose == TensorFilePurpose.SNAPSHOT else {}

    def _open(self, wanted: Mapping[str, np.dtype | None] | None) -> Hdf5File:
        require_plain(self.path.parent)
        return Hdf5File(self.path, None if wanted is None else {**wanted, _CHECKSUMS: None})


def tensor_files_in(folder: Path) -> list[TensorFile]:
    """Return the tensor files in a process's folder of tensors, in the order of their names."""
    return list(filter(None, map(parse_tensor_file, sorted_glob(folder, "*.h5"))))


def parse_tensor_file(path: Path) -> TensorFile | None:
    """Return what a file is by its name, or None if that is no tensor file's."""
    match = _FILE_NAME.fullmatch(path.name)
    if not match:
        return None
    return TensorFile(path, TensorFilePurpose(match["purpose"]), int(match["step"]))


def dataset_path(*parts: object) -> str:
    """Join names into the path of a dataset. Empty ones are left out, odd characters escaped."""
    escaped = [_NEEDS_ESCAPE.sub(_escape, str(part)) for part in parts]
    return "/".join(filter(None, escaped))


def write_tensor_file(
    folder: Path,
    purpose: TensorFilePurpose,
    step: int,
    index: Any,
    tensors: Sequence[tuple[TensorFileEntry, Any]],
) -> None:
    """Write a tensor file at once. The arguments are those of `prepare_tensor_file`."""
    write = prepare_tensor_file(folder, purpose, step, index, tensors)
    write()


def prepare_tensor_file(
    folder: Path,
    purpose: TensorFilePurpose,
    step: int,
    index: Any,
    tensors: Sequence[tuple[TensorFileEntry, Any]],
) -> Callable[[], None]:
    """Lay out a tensor file, and return the function that writes it.

    That function uses no libhdf5, so any thread may call it. Each tensor comes with a buffer of
    its bytes in row-major order.
    """
    text = to_json(index).encode()
    # Padded to a power of two, so that the next file is likely to have the same layout.
    text = text.ljust(1 << (len(text) - 1).bit_length())
    layout = _cached_layout(purpose, len(text), _specs_of(tensors))
    contents = _contents(layout, text, tensors)

    def write() -> None:
        contents.append((layout.checksums_offset, checksum_rows(contents)))
        folder.mkdir(exist_ok=True)
        os.close(layout.image.create(_unused_path(folder, purpose, step), contents, OWNER))

    return write


def prepare_shared_file(tensors: Sequence[tuple[TensorFileEntry, Any]]) -> Callable[[Path], None]:
    """Do the same for a shared file. The function fills the existing file that it is given."""
    empty_index = b"{}"
    layout = _lay_out(SHARED, len(empty_index), _specs_of(tensors))
    contents = _contents(layout, empty_index, tensors)

    def fill(path: Path) -> None:
        descriptor = os.open(path, os.O_WRONLY)
        try:
            checksums = (layout.checksums_offset, checksum_rows(contents))
            layout.image.fill(descriptor, [*contents, checksums])
        except OSError:
            os.ftruncate(descriptor, 0)  # a full disk must not stay full
            raise
        finally:
            os.close(descriptor)

    return fill


def checksum_rows(contents: Sequence[tuple[int, Any]]) -> bytes:
    """Return the bytes of the dataset `checksums`, given each other dataset's offset and bytes."""
    return np.array([(offset, _crc(data)) for offset, data in contents], "<u8").tobytes()


class _DatasetSpec(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str  # torch's name


class _FileLayout(NamedTuple):
    image: FileImage
    index_offset: int
    tensor_offsets: list[int]
    checksums_offset: int


def _specs_of(tensors: Sequence[tuple[TensorFileEntry, Any]]) -> tuple[_DatasetSpec, ...]:
    specs = []
    for entry, _ in tensors:
        specs.append(_DatasetSpec(entry.path, tuple(entry.layout["shape"]), entry.layout["dtype"]))
    return tuple(specs)


def _contents(
    layout: _FileLayout, index_text: bytes, tensors: Sequence[tuple[TensorFileEntry, Any]]
) -> list[tuple[int, Any]]:
    """Return the offset and the bytes of each dataset that is not empty."""
    contents = [(layout.index_offset, index_text)]
    for offset, (_, data) in zip(layout.tensor_offsets, tensors, strict=True):
        if len(data):
            contents.append((offset, data))
    return contents


def _lay_out(purpose: str, index_size: int, datasets: tuple[_DatasetSpec, ...]) -> _FileLayout:
    image = FileImage()
    with new_file(image) as file:
        file.attrs["purpose"] = np.bytes_(purpose)
        checksums_offset = reserve(file, _CHECKSUMS, (1 + len(datasets), 2), "<u8").get_offset()
        index_offset = reserve(file, _INDEX, (index_size,), "u1").get_offset()
        tensor_offsets = []
        for spec in datasets:
            dataset = reserve(file, spec.path, spec.shape, storage_dtype(spec.dtype))
            set_text_attribute(dataset, "dtype", spec.dtype)
            tensor_offsets.append(dataset.get_offset())
    return _FileLayout(image, index_offset, tensor_offsets, checksums_offset)


# For a small model, laying out is most of a snapshot's cost.
_cached_layout = functools.lru_cache(2)(_lay_out)


def _version_of(path: Path) -> tuple[int, ...]:
    """Return what changes when a file is changed or replaced, as a key for caches."""
    try:
        status = path.stat()
    except OSError:
        return ()  # opening it says why
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(4)  # a restore loads thousands of tensors through one index
def _shared_names(file: TensorFile, _version: tuple[int, ...]) -> dict[str, str]:
    """Return the name of the shared file that holds each dataset."""
    names: dict[str, str] = {}
    for name, datasets in file._shared_datasets().items():
        names |= dict.fromkeys(datasets, name)
    return names


@functools.cache  # every rank and every snapshot may need the same file
def _verify_shared_file(path: Path, _version: tuple[int, ...], datasets: tuple[str, ...]) -> None:
    file = Hdf5File(path, None)
    for name in datasets:
        _read_verified(file, name)


def _unused_path(folder: Path, purpose: TensorFilePurpose, step: int) -> Path:
    path = folder / f"{purpose}-{step:06}.h5"
    part = 1
    while path.exists():
        part += 1
        path = folder / f"{purpose}-{step:06}-{part}.h5"
    return path


def _crc(data: Any) -> int:
    """Each piece counts as progress, or a snapshot of many gigabytes would look like a stall."""
    crc = 0
    for start in range(0, len(data), PIECE_BYTES):
        crc = zlib.crc32(memoryview(data)[start : start + PIECE_BYTES], crc)
        FileImage.pieces_written += 1
    return crc


def _read_verified(file: Hdf5File, name: str) -> np.ndarray:
    """Return a whole dataset, flattened, if it matches its checksum."""
    values = file.read(name)
    if _CHECKSUMS not in file.datasets or not values.size:
        return values
    rows = file.read(_CHECKSUMS)
    by_offset = dict(zip(rows[0::2].tolist(), rows[1::2].tolist(), strict=False))
    offset = file.dataset(name).place
    if not isinstance(offset, int) or by_offset.get(offset) != zlib.crc32(values.view("u1").data):
        raise file.unreadable(f"'{name}' fails its checksum")
    return values


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"
