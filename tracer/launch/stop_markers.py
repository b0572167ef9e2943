"""Empty files that tell a process to stop recording, or tell readers why it has stopped.

`trace record` and the recorder both write them, in situations where the trace itself cannot be
written: the size limit is reached, the disk is full, or the folder has stalled.
"""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote, unquote

from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.run_folder import STOPPED_PREFIX

# Appears in a launch's folder once nothing more can be dropped to keep its size limit.
FULL_FILE = "full"
# In a launch's folder, it stops all ranks' snapshots. In a process's, its last one was not taken.
_NO_SNAPSHOTS_PREFIX = "no-snapshots-"

CAUSE_FULL = "the run has reached --max-size"
CAUSE_STALLED = "the run's folder stalled"


def mark_stopped(process_folder: Path, cause: str) -> Path:
    """Create the marker that says why a process stopped recording, and return its path.

    The cause is in the file's name, because a full disk still has room for a name.
    """
    return _create(process_folder / f"{STOPPED_PREFIX}{quote(cause, '')}")


def mark_no_snapshots(folder: Path, reason: str | None) -> None:
    """Say why a launch or a process takes no snapshots, or with None, that it does again."""
    with contextlib.suppress(OSError):
        for marker in sorted_glob(folder, f"{_NO_SNAPSHOTS_PREFIX}*"):
            marker.unlink()
    if reason is not None:
        _create(folder / f"{_NO_SNAPSHOTS_PREFIX}{quote(reason, ' ,')}")


def why_no_snapshots(folder: Path) -> str | None:
    """Return the reason that `mark_no_snapshots` was last given for a folder."""
    with contextlib.suppress(OSError):
        for marker in sorted_glob(folder, f"{_NO_SNAPSHOTS_PREFIX}*"):
            return unquote(marker.name.removeprefix(_NO_SNAPSHOTS_PREFIX))
    return None


def _create(marker: Path) -> Path:
    with contextlib.suppress(OSError):
        os.close(os.open(marker, os.O_WRONLY | os.O_CREAT, 0o666))
    return marker
