"""Lists folders that another process may be removing, as each rank of a job does with its own."""

import errno
from pathlib import Path

_GONE = errno.ENOENT, errno.ESTALE


def sorted_glob(folder: Path, pattern: str) -> list[Path]:
    """As `Path.glob`, sorted. In Python 3.11 that fails if a folder goes while it looks."""
    found = [folder]
    for part in pattern.split("/"):
        found = [path for each in found for path in _inside(each, part)]
    return sorted(found)


def _inside(folder: Path, pattern: str) -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return []
