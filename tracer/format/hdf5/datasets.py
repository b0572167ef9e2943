"""Reads the datasets of one of our HDF5 files with plain file reads.

libhdf5 is only asked where they lie, in a subprocess. Its answers are checked here against the
format and the file's size, so that a damaged or crafted file is refused with one clear line.
"""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.hdf5.chunks import Chunks
from ranktrace._tracer.format.hdf5.metadata import DatasetMetadata, dtype_key
from ranktrace._tracer.format.hdf5.truncated import remaining_rows
from ranktrace._tracer.format.schema import FORMAT_NAME, FORMAT_VERSION, TABLES

# What precedes a cut is of use in these datasets. A tensor that lacks its end is refused.
_READABLE_IN_PART = (*TABLES, "commits")
_NUMERIC_KINDS = "biufc"  # NumPy's letters for bool, integers, floats and complex numbers
_cached_dtype_key = functools.cache(dtype_key)


class FileReplaced(Unreadable):
    """Another file has taken this one's name, as when a segment's detail was dropped."""


class StoredDataset(NamedTuple):
    """A dataset whose bytes are known to be in the file, so that its size can be trusted."""

    dtype: np.dtype
    shape: tuple[int, ...]
    place: int | Chunks  # an offset, if it lies in one piece
    label: str | None = None  # torch's name for a tensor's dtype
    recovered: np.ndarray | None = None  # its last rows, if the file ends within their chunk

    @property
    def stored_bytes(self) -> int:
        if isinstance(self.place, Chunks):
            return self.place.stored_bytes
        return self.dtype.itemsize * math.prod(self.shape)


class Hdf5File:
    """A trace file, a segment or a tensor file. It is not kept open, and can be pickled."""

    def __init__(self, path: Path, wanted: Mapping[str, np.dtype | None] | None) -> None:
        """`wanted` maps names to a table's dtype, or to None for a tensor. None means all."""
        require_plain(path)
        self.path = path
        metadata = metadata_process.locate(path, None if wanted is None else list(wanted))
        if "refusal" in metadata:
            if path.exists() and not os.access(path, os.R_OK):  # whole tensors are the owner's
                raise Unreadable(f"cannot read {path}: it is not yours to read")
            raise self.unreadable(metadata["refusal"])
        self.size = metadata["size"]
        self.truncated = metadata.get("truncated")  # its tables then have fewer rows
        # For a segment, how many rows each table has in earlier segments. Otherwise None.
        self.origin: Any = metadata["attributes"]["origin"]
        self._require_our_format(metadata["attributes"])

        table_dtypes = wanted or {}
        self.datasets: dict[str, StoredDataset] = {}
        with self._as_unreadable():
            for name, described in metadata["datasets"].items():
                if isinstance(described, str):
                    raise ValueError(described)
                if described is not None:
                    self.datasets[name] = self._check(name, described, table_dtypes.get(name))

    def dataset(self, name: str) -> StoredDataset:
        """Return a dataset that the file must have."""
        if name not in self.datasets:
            raise self.unreadable(f"it has no '{name}'")
        return self.datasets[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a range of a dataset's elements, flattened in row-major order."""
        dataset = self.dataset(name)
        length = math.prod(dataset.shape)
        stop = length if stop is None else min(stop, length)
        if dataset.recovered is None or stop <= length - len(dataset.recovered):
            return self._read_stored(dataset, start, stop)
        intact = length - len(dataset.recovered)
        recovered = dataset.recovered[max(start - intact, 0) : stop - intact]
        if start >= intact:
            return recovered.copy()
        return np.concatenate([self._read_stored(dataset, start, intact), recovered])

    def unreadable(self, cause: str) -> Unreadable:
        """Return the error that refuses this file."""
        return Unreadable(f"{self.path} cannot be read as a trace: {cause}")

    def _read_stored(self, dataset: StoredDataset, start: int, stop: int) -> np.ndarray:
        dtype = dataset.dtype
        with self._as_unreadable(), open(self.path, "rb", buffering=0) as stream:
            # By size, since another host may see the same file under another inode.
            if os.fstat(stream.fileno()).st_size != self.size:
                raise FileReplaced(f"{self.path} was replaced while it was being read")
            if isinstance(dataset.place, Chunks):
                return dataset.place.read(stream.fileno(), dtype, start, stop)
            offset = dataset.place + start * dtype.itemsize
            return _read_exactly(stream, offset, (stop - start) * dtype.itemsize).view(dtype)

    @contextmanager
    def _as_unreadable(self) -> Iterator[None]:
        """Turn a failure to read or to check into an `Unreadable` that names this file."""
        try:
            yield
        except OSError as error:
            raise Unreadable(f"cannot read {self.path}: {error.strerror}") from error
        except ValueError as error:
            raise self.unreadable(self.truncated or str(error)) from error

    def _require_our_format(self, attributes: dict[str, Any]) -> None:
        version = attributes["version"]
        if attributes["format"] != FORMAT_NAME or not isinstance(version, int):
            raise Unreadable(f"{self.path} is an HDF5 file, but not a trace")
        if version > FORMAT_VERSION:
            raise Unreadable(
                f"{self.path} has format version {version}, and this ranktrace reads up to "
                f"version {FORMAT_VERSION}; upgrade ranktrace"
            )

    def _check(
        self, name: str, metadata: DatasetMetadata, table_dtype: np.dtype | None
    ) -> StoredDataset:
        dtype = _allowed_dtype(metadata, table_dtype)
        if dtype is None or dtype.itemsize != metadata["itemsize"]:
            raise ValueError(f"'{name}' is not the dataset that the format prescribes")
        shape = tuple(metadata["shape"])
        recovered = None
        if self.truncated and table_dtype is not None and name in _READABLE_IN_PART:
            metadata, recovered = remaining_rows(self.path, self.size, metadata, dtype)
            shape = (metadata["shape"][0] + len(recovered),)
        place = self._checked_place(name, metadata)
        return StoredDataset(dtype, shape, place, metadata.get("label"), recovered)

    def _checked_place(self, name: str, metadata: DatasetMetadata) -> int | Chunks:
        size = math.prod(metadata["shape"]) * metadata["itemsize"]
        if not size:
            return 0
        if "chunks" in metadata:
            return Chunks.checked(name, metadata, self.size)
        offset = metadata["offset"]
        if offset is None or offset + size > self.size:
            raise ValueError(f"'{name}' declares more bytes than the file holds")
        return offset


def _allowed_dtype(metadata: DatasetMetadata, table_dtype: np.dtype | None) -> np.dtype | None:
    """Return a dataset's dtype if it is the table's own, or any numeric one for a tensor."""
    key = metadata["dtype"]
    if table_dtype is None:
        return np.dtype(key) if key[1] in _NUMERIC_KINDS else None  # as in `<f4`
    if key == _cached_dtype_key(table_dtype) and len(metadata["shape"]) == 1:
        return table_dtype
    return None


def _read_exactly(stream: FileIO, offset: int, size: int) -> np.ndarray:
    data = np.empty(size, "u1")
    stream.seek(offset)
    unread = memoryview(data.data)
    while len(unread):
        count = stream.readinto(unread)
        if not count:
            raise ValueError("it is cut short")
        unread = unread[count:]
    return data
