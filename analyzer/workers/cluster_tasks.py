"""What a task needs of a cluster's worker: the same ranktrace, and the same files."""

import hashlib
import io
import pickle
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ranktrace._location import PACKAGE_FOLDER

Files = dict[str, int | None]  # sizes, and None for a folder


@cache
def release() -> str:
    """With a digest of the code, since checkouts share a version number."""
    digest = hashlib.sha256()
    for folder in ("_analyzer", "_tracer/format"):
        for path in sorted(Path(PACKAGE_FOLDER, folder).rglob("*.py")):
            digest.update(path.read_bytes())
    try:
        version = metadata.version("ranktrace")
    except metadata.PackageNotFoundError:
        version = "unreleased"
    return f"{version} ({digest.hexdigest()[:8]})"


class _Pickler(pickle.Pickler):
    """Workers have another working directory."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.paths: list[Path] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Path):
            return NotImplemented
        self.paths.append(value.absolute())
        return Path, (str(self.paths[-1]),)


def packed(function: Callable[[Any], Any], item: Any) -> tuple[bytes, Files]:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump((function, item))
    return stream.getvalue(), _found(pickler.paths)


def unseen(files: Files) -> str | None:
    """The first that is missing here, or is another file of that name."""
    found = _found([Path(name) for name in files])
    return next((name for name, size in files.items() if found.get(name, -1) != size), None)


def _found(paths: list[Path]) -> Files:
    found: Files = {}
    for path in paths:
        try:
            size = path.stat().st_size
        except OSError:
            continue
        found[str(path)] = None if path.is_dir() else size
    return found
