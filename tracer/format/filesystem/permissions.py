"""Chooses file modes, so that nobody can read a copy who cannot read its original.

A trace holds the user's source, and reports and packs hold parts of the trace. A mode here is an
upper limit: the umask still applies to the file that is created with it.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

EVERYONE = 0o666
GROUP = 0o660
OWNER = 0o600


def mode_for_copy(original: str | Path, folder: Path) -> int:
    """Return the mode for a new file in `folder` that holds some of the file `original`.

    The folders on the way to the original count too, except those that also enclose the copy.
    """
    try:
        path = Path(os.path.realpath(original))
        folder = Path(os.path.realpath(folder))
        group = _group_of_new_files(folder)
        mode = _mode_with_same_access(path, stat.S_IRGRP, stat.S_IROTH, group)
        for parent in path.parents:
            if not folder.is_relative_to(parent):
                mode &= _mode_with_same_access(parent, stat.S_IXGRP, stat.S_IXOTH, group)
    except OSError:
        return OWNER
    return mode


def mode_for_traces(traces: Iterable[Path], folder: Path) -> int:
    """Return the mode for a new file in `folder` that is made from traces.

    Each trace is a finished file or a folder of segments.
    """
    mode = EVERYONE
    for trace in traces:
        files = trace.glob("*.h5") if trace.is_dir() else [trace]
        for file in files:
            mode &= mode_for_copy(file, folder)
    return mode


def restrict(path: Path, mode: int) -> None:
    """Take from an existing file the permissions that `mode` lacks."""
    current = stat.S_IMODE(path.stat().st_mode)
    if current & mode != current:
        with contextlib.suppress(OSError):  # FAT and some mounted buckets have no modes
            path.chmod(current & mode)


def _mode_with_same_access(path: Path, group_bit: int, others_bit: int, new_group: int) -> int:
    """Return the widest mode that admits only those to whom `path` grants the given bits."""
    status = path.stat()
    if not status.st_mode & group_bit:
        return OWNER
    if status.st_mode & others_bit:
        return EVERYONE
    if status.st_gid == new_group and not _has_access_list(path):
        return GROUP
    return OWNER


def _has_access_list(path: Path) -> bool:
    """With a POSIX ACL, the group's bits are only a mask, and the group may have no access."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):
        return False


def _group_of_new_files(folder: Path) -> int:
    while not folder.exists():
        folder = folder.parent
    status = folder.stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
