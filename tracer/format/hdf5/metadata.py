"""Asks libhdf5 where a file's datasets lie, and never for their bytes.

metadata_process.py also runs this file as a script, so it imports nothing of ours, and its answers
are JSON. datasets.py checks them before it reads anything.
"""

import contextlib
import io
import json
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    import h5py

# Limits for the script, far above what a real file needs.
SECONDS_FOR_A_FILE = 10  # of CPU time
_MOST_EXTRA_MEMORY = 1 << 30

_FILE_ATTRIBUTES = ("format", "version", "origin")
_LARGEST_ATTRIBUTE = 1024  # bytes
_PADDED_SIZE = 1 << 60  # more than any file's headers declare

# By the encoding of an HDF5 type, since making a dtype takes as long as all the rest.
_dtype_keys: dict[bytes, str] = {}


class DatasetMetadata(TypedDict):
    """What a file's headers claim about one dataset. It has `offset`, or else the chunks' keys."""

    dtype: str  # from `dtype_key`
    itemsize: int
    shape: list[int]
    label: NotRequired[str | None]  # its attribute `dtype`, which has torch's name
    offset: NotRequired[int | None]  # None if it was never written
    chunk_shape: NotRequired[list[int]]
    filters: NotRequired[list[int]]  # HDF5's numbers for them
    # For each: its first row, its offset, its stored size, and a mask of the filters left out.
    chunks: NotRequired[list[list[int]]]


class FileMetadata(TypedDict, total=False):
    """What a file's headers claim. A file that cannot be opened has only `refusal`."""

    refusal: str
    size: int
    attributes: dict[str, Any]
    datasets: dict[str, DatasetMetadata | str | None]  # a text says why it is refused; None: absent
    truncated: str  # libhdf5's message, if the file lacks its end


def locate(path: str, names: list[str] | None) -> FileMetadata:
    """Describe the named datasets of a file. Without `names`, describe all, with their labels."""
    import h5py

    try:
        with h5py.File(path, "r", driver="sec2", locking=False) as file:
            return _describe_file(file, os.fstat(file.id.get_vfd_handle()).st_size, names)
    except Exception as error:  # h5py has a dozen classes for a damaged file
        cause = _first_line(error)
    if names is not None and "truncated file" in cause:
        with contextlib.suppress(Exception), _PaddedFile(path) as stream, h5py.File(stream) as file:
            metadata = _describe_file(file, os.fstat(stream.fileno()).st_size, names)
            metadata["truncated"] = cause
            return metadata
    return {"refusal": cause}


def plain_dataset(file: "h5py.File", path: str) -> "h5py.Dataset":
    """Open a dataset, but refuse anything that would make libhdf5 open another file."""
    import h5py

    found = file.id
    for name in path.encode().split(b"/"):
        if not isinstance(found, h5py.h5g.GroupID) or not found.links.exists(name):
            raise KeyError(f"it has no '{path}'")
        if found.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise ValueError(f"'{path}' leads out of the file")
        found = h5py.h5o.open(found, name)
    if isinstance(found, h5py.h5d.DatasetID):
        options = found.get_create_plist()
        if options.get_layout() != h5py.h5d.VIRTUAL and not options.get_external_count():
            return h5py.Dataset(found, readonly=True)
    raise ValueError(f"'{path}' is not a dataset of this file")


def dtype_key(dtype: Any) -> str:
    """Return a text that is equal for equal NumPy dtypes."""
    return str(dtype.descr if dtype.names else dtype.str)


class _PaddedFile(io.FileIO):
    """A file that seems to go on with zeros, since libhdf5 refuses one that is too short."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = _PADDED_SIZE if whence == os.SEEK_END else offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = os.pread(self.fileno(), len(view), self._position).ljust(len(view), b"\0")
        self._position += len(view)
        return len(view)


def _describe_file(file: "h5py.File", size: int, names: list[str] | None) -> FileMetadata:
    attributes = {name: _small_attribute(file, name) for name in _FILE_ATTRIBUTES}
    if names is None:
        datasets = _describe_all_datasets(file)
    else:
        datasets = {name: _describe_or_refuse(file, name) for name in names}
    return {"size": size, "attributes": attributes, "datasets": datasets}


def _describe_all_datasets(file: "h5py.File") -> dict[str, DatasetMetadata | str | None]:
    names: list[str] = []
    file.visit(names.append)  # by hard links only
    datasets: dict[str, DatasetMetadata | str | None] = {}
    for name in names:
        metadata = _describe_or_refuse(file, name)
        if isinstance(metadata, dict):  # groups are refused
            metadata["label"] = _small_attribute(file[name], "dtype")
            datasets[name] = metadata
    return datasets


def _describe_or_refuse(file: "h5py.File", name: str) -> DatasetMetadata | str | None:
    if "/" not in name and not file.id.links.exists(name.encode()):
        return None
    try:
        return _describe_dataset(plain_dataset(file, name).id, file.userblock_size)
    except Exception as error:
        return _first_line(error)


def _describe_dataset(dataset: "h5py.h5d.DatasetID", user_block: int) -> DatasetMetadata:
    import h5py

    hdf5_type = dataset.get_type()
    encoding = hdf5_type.encode()
    if encoding not in _dtype_keys:
        _dtype_keys[encoding] = dtype_key(hdf5_type.dtype)
    metadata = DatasetMetadata(
        dtype=_dtype_keys[encoding], itemsize=hdf5_type.get_size(), shape=list(dataset.shape)
    )
    options = dataset.get_create_plist()
    if options.get_layout() != h5py.h5d.CHUNKED or user_block:
        metadata["offset"] = dataset.get_offset()
        return metadata
    metadata["chunks"] = [
        [chunk.chunk_offset[0], chunk.byte_offset, chunk.size, chunk.filter_mask]
        for chunk in _chunks_of(dataset)
    ]
    metadata["chunk_shape"] = list(options.get_chunk())
    metadata["filters"] = [options.get_filter(index)[0] for index in range(options.get_nfilters())]
    return metadata


def _chunks_of(dataset: "h5py.h5d.DatasetID") -> list["h5py.h5d.StoreInfo"]:
    if not hasattr(dataset, "chunk_iter"):  # which needs a recent libhdf5
        return [dataset.get_chunk_info(number) for number in range(dataset.get_num_chunks())]
    chunks: list[h5py.h5d.StoreInfo] = []
    dataset.chunk_iter(chunks.append)
    return chunks


def _small_attribute(holder: "h5py.HLObject", name: str) -> Any:
    """Return an attribute that is a short text or a few whole numbers, and otherwise None."""
    if name not in holder.attrs:
        return None
    stored = holder.attrs.get_id(name)
    if stored.dtype.kind not in "iuS" or not 0 < stored.get_storage_size() <= _LARGEST_ATTRIBUTE:
        return None
    value = holder.attrs[name]
    if stored.dtype.kind != "S":
        return value.tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else None


def _first_line(error: Exception) -> str:
    message = str(error)
    if isinstance(error, KeyError) and error.args:  # whose `str` adds quotes
        message = str(error.args[0])
    return message.partition("\n")[0] or type(error).__name__


def _serve() -> None:
    """Answer each line of JSON on stdin with one on stdout. Passing a limit ends the process."""
    import h5py  # noqa: F401 (its memory counts before the limit is set)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        _limit_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print(flush=True)  # ready
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_A_FILE)
        path, names = json.loads(line)
        print(json.dumps(locate(path, names)), flush=True)


def _limit_memory() -> None:
    with open("/proc/self/statm") as sizes:
        present = int(sizes.read().split()[0]) * resource.getpagesize()
    limit = present + _MOST_EXTRA_MEMORY
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]  # the parent's, so that both use the same h5py
    _serve()
