"""What a task needs of a Dask worker: the same ranktrace, and the same files as the caller.

`cluster.py` sends both along with each task, and the worker checks them before it begins.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ranktrace._location import PACKAGE_FOLDER

FileSizes = dict[str, int | None]  # by absolute path; None for a folder


@cache
def release() -> str:
    """Return ranktrace's version with a hash of its code, since checkouts share a version."""
    code_hash = hashlib.sha256()
    for folder in ("_analyzer", "_tracer/format"):
        for path in sorted(Path(PACKAGE_FOLDER, folder).rglob("*.py")):
            code_hash.update(path.read_bytes())
    try:
        version = metadata.version("ranktrace")
    except metadata.PackageNotFoundError:
        version = "unreleased"
    return f"{version} ({code_hash.hexdigest()[:8]})"


class _AbsolutePathPickler(pickle.Pickler):
    """Makes every `Path` absolute, since workers have another working directory, and lists them."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.paths: list[Path] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Path):
            return NotImplemented
        self.paths.append(value.absolute())
        return Path, (str(self.paths[-1]),)


def pickle_task(function: Callable[[Any], Any], item: Any) -> tuple[bytes, FileSizes]:
    """Return a task for `tasks.perform`, and the existing files that it names."""
    stream = io.BytesIO()
    pickler = _AbsolutePathPickler(stream)
    pickler.dump((function, item))
    return stream.getvalue(), _sizes_of(pickler.paths)


def first_unseen_file(expected: FileSizes) -> str | None:
    """Return a file that this machine lacks, or that has another size here."""
    found = _sizes_of(map(Path, expected))
    for name, size in expected.items():
        if name not in found or found[name] != size:
            return name
    return None


def _sizes_of(paths: Iterable[Path]) -> FileSizes:
    sizes: FileSizes = {}
    for path in paths:
        try:
            size = path.stat().st_size
        except OSError:
            continue
        sizes[str(path)] = None if path.is_dir() else size
    return sizes
