"""A run may be a stranger's, so its links are not followed unless the user vouches for it."""

import os
import stat
from pathlib import Path

from ranktrace._tracer.format.errors import Unreadable

VARIABLE = "RANKTRACE_TRUST"


def is_trusted() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def require_plain(path: Path) -> None:
    """Of something inside a run: a file or a folder, and no link, pipe or device."""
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
    try:
        require_plain(path)
    except Unreadable:
        return False
    return True
