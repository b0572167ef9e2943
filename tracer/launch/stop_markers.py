"""Files that tell a process to stop recording, and that tell readers why one has stopped."""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

from ranktrace._tracer.format.run_folder import STOPPED_PREFIX

FULL_FILE = "full"  # in a launch's folder, once nothing more can be dropped to keep its size limit
CAUSE_FULL = "the run has reached --max-size"
CAUSE_STALLED = "the run's folder stalled"


def mark_stopped(process: Path, cause: str) -> Path:
    """The cause is in the file's name, for which a full disk has room."""
    mark = process / f"{STOPPED_PREFIX}{quote(cause, '')}"
    with contextlib.suppress(OSError):
        os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o666))
    return mark
