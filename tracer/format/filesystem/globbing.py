"""Lists folders that another process may be removing, as each node of a job does with its own."""

import errno
from pathlib import Path

_GONE = (errno.ENOENT, errno.ESTALE)


def sorted_glob(folder: Path, pattern: str) -> list[Path]:
    """Return `sorted(folder.glob(pattern))`, without the folders that vanish during the search.

    In Python 3.11, `Path.glob` raises for such a folder.
    """
    found = [folder]
    for part in pattern.split("/"):
        parents = found
        found = []
        for parent in parents:
            found += _glob_one_level(parent, part)
    return sorted(found)


def _glob_one_level(folder: Path, pattern: str) -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return []
