"""Files of whole tensors: those that were kept, snapshots, and the black box of a failure."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.checksums import CHECKSUMS, checksum_rows, read_verified
from ranktrace._tracer.format.dtypes import storage_dtype
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.hdf5.file_image import FileImage, label, new_file, reserve
from ranktrace._tracer.format.reading.validation import LAYOUT, fits
from ranktrace._tracer.format.writing.writer import to_json

# A replay really runs the steps before it, in which DDP settles its buckets.
FIRST_USABLE_SNAPSHOT = 3
_LARGEST_INDEX = 256 << 20
_SPECIAL = re.compile(r"[%/\0\ud800-\udfff]|^\.$")
_NAME = re.compile(r"(kept|snapshot|blackbox)-([0-9]+)(?:-[0-9]+)?\.h5")


class TensorFilePurpose(StrEnum):
    KEPT = "kept"
    SNAPSHOT = "snapshot"
    BLACK_BOX = "blackbox"


_TENSORS = [{"name": str, "owner": str, "layout": LAYOUT, "dataset": str, "event": int}]
_INDEXES = {
    TensorFilePurpose.KEPT: {"tensors": _TENSORS},
    TensorFilePurpose.SNAPSHOT: {"event": int, "weights": _TENSORS, "buffers": _TENSORS},
    TensorFilePurpose.BLACK_BOX: {"batches": [{"event": int, "role": str, "tensors": _TENSORS}]},
}


class TensorFileEntry(NamedTuple):
    """A tensor in a bundle. `path` is its dataset's."""

    path: str
    layout: dict[str, Any]


class TensorFile(NamedTuple):
    path: Path
    purpose: TensorFilePurpose
    step: int  # provisional

    def read_index(self) -> Any:
        """What the bundle says about its tensors. docs/format.md gives the keys."""
        file = self._file({"index": np.dtype("u1")})
        if file.dataset("index").shape[0] > _LARGEST_INDEX:
            raise file.unreadable("its index is too large")
        try:
            index = json.loads(read_verified(file, "index").tobytes())
        except (ValueError, RecursionError) as error:
            raise file.unreadable("its index is not JSON") from error
        if not fits(index, _INDEXES[self.purpose]):
            raise file.unreadable("its index is not as the format prescribes")
        return index

    def load(self, dataset: str) -> np.ndarray:
        """A dtype that NumPy lacks comes as unsigned integers with the same bits."""
        file = self._file({dataset: None})
        return read_verified(file, dataset).reshape(file.dataset(dataset).shape)

    def verify(self) -> None:
        """Reads all of it, and raises `Unreadable` if a part is damaged."""
        self.read_index()
        file = self._file(None)
        for name in file.datasets.keys() - {CHECKSUMS}:
            read_verified(file, name)

    def copy_to(self, folder: Path, shift: int, index: Any = None) -> None:
        """For a trace in which its events' sequence numbers are higher by `shift`."""
        index = index or self.read_index()
        for holder in (index, *index.get("tensors", ())):
            if "event" in holder:
                holder["event"] += shift
        file = self._file(None)
        tensors = [
            (
                TensorFileEntry(name, {"shape": each.shape, "dtype": each.label}),
                read_verified(file, name).tobytes(),
            )
            for name, each in file.datasets.items()
            if each.label
        ]
        write_tensor_file(folder, self.purpose, self.step, index, tensors)

    def _file(self, wanted: Mapping[str, np.dtype | None] | None) -> Hdf5File:
        require_plain(self.path.parent)
        return Hdf5File(self.path, None if wanted is None else {**wanted, CHECKSUMS: None})


def tensor_files_in(folder: Path) -> list[TensorFile]:
    matches = [(path, _NAME.fullmatch(path.name)) for path in sorted_glob(folder, "*.h5")]
    return [
        TensorFile(path, TensorFilePurpose(match[1]), int(match[2]))
        for path, match in matches
        if match
    ]


def dataset_path(*parts: object) -> str:
    """A slash in a name would make a group, and a lone dot is HDF5's own."""
    return "/".join(filter(None, [_SPECIAL.sub(_escape, str(part)) for part in parts]))


def write_tensor_file(
    folder: Path,
    purpose: TensorFilePurpose,
    step: int,
    index: Any,
    tensors: Sequence[tuple[TensorFileEntry, Any]],
) -> None:
    prepare_tensor_file(folder, purpose, step, index, tensors)()


def prepare_tensor_file(
    folder: Path,
    purpose: TensorFilePurpose,
    step: int,
    index: Any,
    tensors: Sequence[tuple[TensorFileEntry, Any]],
) -> Callable[[], None]:
    """Each tensor comes with a buffer of its bytes in row-major order.

    Returns what writes the file. That uses no libhdf5, so any thread may call it.
    """
    text = to_json(index).encode()
    text = text.ljust(1 << (len(text) - 1).bit_length())  # so that the next has the same layout
    datasets = tuple((name, tuple(at["shape"]), at["dtype"]) for (name, at), _ in tensors)
    image, (*offsets, checksums_offset) = _lay_out(purpose, len(text), datasets)
    buffers = [text, *(data for _, data in tensors)]
    contents = [(at, data) for at, data in zip(offsets, buffers, strict=True) if len(data)]

    def write() -> None:
        contents.append((checksums_offset, checksum_rows(contents)))
        folder.mkdir(exist_ok=True)
        path, part = folder / f"{purpose}-{step:06}.h5", 1
        while path.exists():
            part += 1
            path = folder / f"{purpose}-{step:06}-{part}.h5"
        os.close(image.create(path, contents, OWNER))

    return write


@functools.lru_cache(2)
def _lay_out(
    purpose: TensorFilePurpose,
    index_size: int,
    datasets: tuple[tuple[str, tuple[int, ...], str], ...],
) -> tuple[FileImage, list[int]]:
    """For a small model this is most of a snapshot's cost."""
    image = FileImage()
    with new_file(image) as file:
        file.attrs["purpose"] = np.bytes_(purpose)
        checksums = reserve(file, CHECKSUMS, (1 + len(datasets), 2), "<u8")
        offsets = [reserve(file, "index", (index_size,), "u1").get_offset()]
        for name, shape, dtype in datasets:
            dataset = reserve(file, name, shape, storage_dtype(dtype))
            label(dataset, "dtype", dtype)
            offsets.append(dataset.get_offset())
        offsets.append(checksums.get_offset())
    return image, offsets


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"
