"""Asks libhdf5 where a file's datasets lie, and never for their bytes.

scout.py also runs this file as a script, so it imports nothing of ours.
"""

import contextlib
import io
import json
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import h5py

SECONDS_FOR_A_FILE = 10  # of CPU time
_MOST_MEMORY = 1 << 30
_ATTRIBUTES = ("format", "version", "origin")
_LARGEST_ATTRIBUTE = 1024  # bytes
_PADDED_SIZE = 1 << 60
_kinds: dict[bytes, tuple[str, int]] = {}


def locate(path: str, names: list[str] | None) -> dict[str, Any]:
    """As JSON. A dataset that is refused has the reason in its place, and so has a file.

    Without `names`, all datasets, each with its attribute `dtype` as its `label`.
    A file that lacks its end has libhdf5's words for that as `truncated`.
    """
    import h5py

    try:
        with h5py.File(path, "r", driver="sec2", locking=False) as file:
            return _contents(file, os.fstat(file.id.get_vfd_handle()).st_size, names)
    except Exception as error:  # h5py has a dozen classes for a damaged file
        cause = _cause(error)
    if names is not None and "truncated file" in cause:
        with contextlib.suppress(Exception), _Padded(path) as stream, h5py.File(stream) as file:
            return _contents(file, os.fstat(stream.fileno()).st_size, names) | {"truncated": cause}
    return {"refusal": cause}


class _Padded(io.FileIO):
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


def _contents(file: "h5py.File", size: int, names: list[str] | None) -> dict[str, Any]:
    return {
        "size": size,
        "attributes": {name: _attribute(file, name) for name in _ATTRIBUTES},
        "datasets": _all_datasets(file)
        if names is None
        else {name: _dataset(file, name) for name in names},
    }


def plain_dataset(file: "h5py.File", path: str) -> "h5py.Dataset":
    """Refuse anything that would make libhdf5 open another file."""
    import h5py

    found = file.id
    for name in path.encode().split(b"/"):
        if not isinstance(found, h5py.h5g.GroupID) or not found.links.exists(name):
            raise KeyError(f"it has no '{path}'")
        if found.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise ValueError(f"'{path}' leads out of the file")
        found = h5py.h5o.open(found, name)
    if isinstance(found, h5py.h5d.DatasetID):
        settings = found.get_create_plist()
        if settings.get_layout() != h5py.h5d.VIRTUAL and not settings.get_external_count():
            return h5py.Dataset(found, readonly=True)
    raise ValueError(f"'{path}' is not a dataset of this file")


def kind_of(dtype: Any) -> str:
    """Equal for equal NumPy dtypes."""
    return str(dtype.descr if dtype.names else dtype.str)


def _all_datasets(file: "h5py.File") -> dict[str, Any]:
    names: list[str] = []
    file.visit(names.append)  # by hard links only
    found = {name: each for name in names if isinstance(each := _dataset(file, name), dict)}
    return {name: at | {"label": _attribute(file[name], "dtype")} for name, at in found.items()}


def _dataset(file: "h5py.File", name: str) -> dict[str, Any] | str | None:
    if "/" not in name and not file.id.links.exists(name.encode()):
        return None
    try:
        return _described(plain_dataset(file, name).id, file.userblock_size)
    except Exception as error:
        return _cause(error)


def _described(dataset: "h5py.h5d.DatasetID", user_block: int) -> dict[str, Any]:
    import h5py

    stored = dataset.get_type()
    if (code := stored.encode()) not in _kinds:  # making a dtype takes as long as all the rest
        _kinds[code] = kind_of(stored.dtype), stored.get_size()
    facts = {"kind": _kinds[code][0], "itemsize": _kinds[code][1], "shape": list(dataset.shape)}
    settings = dataset.get_create_plist()
    if settings.get_layout() != h5py.h5d.CHUNKED or user_block:
        return facts | {"offset": dataset.get_offset()}
    chunks: list[h5py.h5d.StoreInfo] = []
    if hasattr(dataset, "chunk_iter"):
        dataset.chunk_iter(chunks.append)
    else:
        chunks = [dataset.get_chunk_info(number) for number in range(dataset.get_num_chunks())]
    return facts | {
        "chunk": list(settings.get_chunk()),
        "filters": [settings.get_filter(index)[0] for index in range(settings.get_nfilters())],
        "chunks": [(c.chunk_offset[0], c.byte_offset, c.size, c.filter_mask) for c in chunks],
    }


def _attribute(holder: "h5py.HLObject", name: str) -> Any:
    """None unless it is a short text or a few whole numbers."""
    if name not in holder.attrs:
        return None
    stored = holder.attrs.get_id(name)
    if stored.dtype.kind not in "iuS" or not 0 < stored.get_storage_size() <= _LARGEST_ATTRIBUTE:
        return None
    value = holder.attrs[name]
    if stored.dtype.kind != "S":
        return value.tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else None


def _cause(error: Exception) -> str:
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    return str(text).partition("\n")[0] or type(error).__name__


def _serve() -> None:
    """One line of JSON answers each that is read. Passing a limit ends the process."""
    import h5py  # noqa: F401

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            most = int(sizes.read().split()[0]) * resource.getpagesize() + _MOST_MEMORY
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or most < soft:
            resource.setrlimit(resource.RLIMIT_AS, (most, hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print(flush=True)  # ready
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_A_FILE)
        print(json.dumps(locate(*json.loads(line))), flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
