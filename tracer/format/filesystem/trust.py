"""Refuses links, pipes and devices inside a run, since the run may be a stranger's.

A link could make a command read any file of the user's, and a pipe could block it for ever. A user
who made the links vouches for the run by setting RANKTRACE_TRUST.
"""

import os
import stat
from pathlib import Path

from ranktrace._tracer.format.errors import Unreadable

VARIABLE = "RANKTRACE_TRUST"


def is_trusted() -> bool:
    """Return whether the user vouches for the runs that this process reads."""
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def require_plain(path: Path) -> None:
    """Raise `Unreadable` unless `path` is a file or a folder, or a trusted link to one."""
    try:
        mode = path.stat(follow_symlinks=is_trusted()).st_mode
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from error
    if stat.S_ISLNK(mode):
        raise Unreadable(
            f"{path} is a symbolic link, which may lead out of the run; "
            f"if you made it, set {VARIABLE}=1"
        )
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise Unreadable(f"{path} is neither a file nor a folder")


def is_plain(path: Path) -> bool:
    """Return whether `require_plain` accepts a path."""
    try:
        require_plain(path)
    except Unreadable:
        return False
    return True
