"""Empty files that tell a process to stop recording, or tell readers why it has stopped.

`trace record` and the recorder both write them, in situations where the trace itself cannot be
written: the size limit is reached, the disk is full, or the folder has stalled.
"""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

from ranktrace._tracer.format.run_folder import STOPPED_PREFIX

# Appears in a launch's folder once nothing more can be dropped to keep its size limit.
FULL_FILE = "full"

CAUSE_FULL = "the run has reached --max-size"
CAUSE_STALLED = "the run's folder stalled"


def mark_stopped(process_folder: Path, cause: str) -> Path:
    """Create the marker that says why a process stopped recording, and return its path.

    The cause is in the file's name, because a full disk still has room for a name.
    """
    marker = process_folder / f"{STOPPED_PREFIX}{quote(cause, '')}"
    with contextlib.suppress(OSError):
        os.close(os.open(marker, os.O_WRONLY | os.O_CREAT, 0o666))
    return marker
