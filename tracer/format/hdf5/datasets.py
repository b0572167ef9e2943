"""Reads the datasets of one of our files by itself, from where libhdf5 says that they lie."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.hdf5.chunks import Chunks
from ranktrace._tracer.format.hdf5.metadata import kind_of
from ranktrace._tracer.format.hdf5.truncated import rows_left
from ranktrace._tracer.format.schema import FORMAT_NAME, FORMAT_VERSION, TABLES

_TABLES = (*TABLES, "commits")
_kind_of = functools.cache(kind_of)


class FileReplaced(Unreadable):
    """Another file has its name now, as when a segment was thinned."""


class StoredDataset(NamedTuple):
    """All of its bytes are in the file, so its size is no empty claim."""

    dtype: np.dtype
    shape: tuple[int, ...]
    place: int | Chunks  # an offset, if it lies in one piece
    label: str | None = None
    rest: np.ndarray | None = None  # its last rows, if the file ends within their chunk

    @property
    def stored_bytes(self) -> int:
        if isinstance(self.place, Chunks):
            return self.place.stored_bytes
        return self.dtype.itemsize * math.prod(self.shape)


class Hdf5File:
    """It is not kept open, and can be pickled."""

    def __init__(self, path: Path, wanted: Mapping[str, np.dtype | None] | None) -> None:
        """`wanted` has the dtype of each table, and None for a tensor. Without it, all tensors."""
        require_plain(path)
        self.path = path
        found = metadata_process.locate(path, None if wanted is None else list(wanted))
        if "refusal" in found:
            if path.exists() and not os.access(path, os.R_OK):  # whole tensors are the owner's
                raise Unreadable(f"cannot read {path}: it is not yours to read")
            raise self.unreadable(found["refusal"])
        self.size: int = found["size"]
        self.truncated: str | None = found.get("truncated")  # its tables then have fewer rows
        self.origin: Any = found["attributes"]["origin"]  # None unless it is a segment
        self._require_our_format(found["attributes"])
        with self._naming():
            self.datasets = {
                name: self._dataset(name, facts, (wanted or {}).get(name))
                for name, facts in found["datasets"].items()
                if facts is not None
            }

    def dataset(self, name: str) -> StoredDataset:
        if name not in self.datasets:
            raise self.unreadable(f"it has no '{name}'")
        return self.datasets[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Elements in row-major order."""
        dtype, shape, place, _, rest = self.dataset(name)
        stop = math.prod(shape) if stop is None else min(stop, math.prod(shape))
        if rest is not None and stop > (stored := shape[0] - len(rest)):
            before = self.read(name, start, stored) if start < stored else rest[:0]
            return np.concatenate([before, rest[max(start - stored, 0) : stop - stored]])
        with self._naming(), open(self.path, "rb", buffering=0) as stream:
            # By size, since another host may see the same file under another inode.
            if os.fstat(stream.fileno()).st_size != self.size:
                raise FileReplaced(f"{self.path} was replaced while it was being read")
            if isinstance(place, Chunks):
                return place.read(stream.fileno(), dtype, start, stop)
            data = np.empty((stop - start) * dtype.itemsize, "u1")
            stream.seek(place + start * dtype.itemsize)
            unread = memoryview(data.data)
            while len(unread):
                if not (count := stream.readinto(unread)):
                    raise ValueError("it is cut short")
                unread = unread[count:]
            return data.view(dtype)

    def unreadable(self, cause: str) -> Unreadable:
        return Unreadable(f"{self.path} cannot be read as a trace: {cause}")

    @contextmanager
    def _naming(self) -> Iterator[None]:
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

    def _dataset(
        self, name: str, facts: dict[str, Any] | str, table: np.dtype | None
    ) -> StoredDataset:
        if isinstance(facts, str):
            raise ValueError(facts)
        shape = tuple(facts["shape"])
        dtype = _dtype(facts["kind"], shape, table)
        if dtype is None or dtype.itemsize != facts["itemsize"]:
            raise ValueError(f"'{name}' is not the dataset that the format prescribes")
        if self.truncated and table is not None and name in _TABLES:
            facts, rest = rows_left(self.path, self.size, facts, dtype)
            stored = self._placed(name, facts, dtype)
            return stored._replace(shape=(stored.shape[0] + len(rest),), rest=rest)
        return self._placed(name, facts, dtype)

    def _placed(self, name: str, facts: dict[str, Any], dtype: np.dtype) -> StoredDataset:
        shape = tuple(facts["shape"])
        if not (size := math.prod(shape) * dtype.itemsize):
            return StoredDataset(dtype, shape, 0, facts.get("label"))
        if "chunks" in facts:
            return StoredDataset(
                dtype, shape, Chunks.checked(name, facts, self.size), facts.get("label")
            )
        if facts["offset"] is None or facts["offset"] + size > self.size:
            raise ValueError(f"'{name}' declares more bytes than the file holds")
        return StoredDataset(dtype, shape, facts["offset"], facts.get("label"))


def _dtype(kind: str, shape: Sequence[int], table: np.dtype | None) -> np.dtype | None:
    if table is not None:
        return table if kind == _kind_of(table) and len(shape) == 1 else None
    return np.dtype(kind) if kind[1] in "biufc" else None
