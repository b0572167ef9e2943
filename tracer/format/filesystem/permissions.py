"""File modes that keep a copy from being readable by anyone who cannot read its original.

A mode here is an upper limit: the umask still applies to the file that is created with it.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

EVERYONE, GROUP, OWNER = 0o666, 0o660, 0o600


def mode_for_copy(original: str | Path, folder: Path) -> int:
    """For a new file in `folder` that holds some of the file `original`.

    The folders on the way to the original count too, except those that also enclose the copy.
    """
    try:
        path, folder = Path(os.path.realpath(original)), Path(os.path.realpath(folder))
        group = _group_of_new_files(folder)
        mode = _readers(path, stat.S_IRGRP, stat.S_IROTH, group)
        for parent in path.parents:
            if not folder.is_relative_to(parent):
                mode &= _readers(parent, stat.S_IXGRP, stat.S_IXOTH, group)
    except OSError:
        return OWNER
    return mode


def mode_for_traces(traces: Iterable[Path], folder: Path) -> int:
    """The same for what is made from finished files and folders of segments."""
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


def _readers(path: Path, group_bit: int, others_bit: int, group: int) -> int:
    status = path.stat()
    if not status.st_mode & group_bit:
        return OWNER
    if status.st_mode & others_bit:
        return EVERYONE
    if status.st_gid == group and not _has_access_list(path):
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
