"""Locks on folders, by which a reader can tell that a recorded process is still alive.

The kernel drops a lock when its holder ends, however that happens. Unlike a lock file, it is not
copied with a run, and a reader needs no right to write. Other hosts may not see it.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, after any earlier holder. Without locks on its disk, do nothing."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)  # not LOCK_UN, by which a forked child would free its parent's


def is_locked(folder: Path) -> bool:
    """Return whether some process holds a folder's lock."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
