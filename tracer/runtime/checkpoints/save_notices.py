"""Lets rank 0 tell the other ranks in which steps it has saved a checkpoint.

The recorder adds no collective, so this goes through a small file in the folder of rank 0's launch.
Ranks whose node cannot see that folder never hear of a save. All reading and writing is done on
background threads, since the folder may stall.
"""

import contextlib
import json
import threading
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.runtime.process.facts import rank_facts
from ranktrace._tracer.runtime.recorder import Recorder

# A rank can act on a notice for this many steps, and looks for one several times within them.
REMEMBERED_STEPS = 256
_POLL_STEPS = 64
_POLL_SECONDS = 5
_WAIT_AT_THE_END_SECONDS = 1
_FILE_NAME = "saved-steps.json"


class SaveNotices:
    """One rank's end of the notices. Rank 0 only writes them, and the others only read."""

    def __init__(self, launch_folder: Path, is_writer: bool) -> None:
        self._folder = launch_folder
        self._is_writer = is_writer
        self._saved: deque[int] = deque(maxlen=REMEMBERED_STEPS)
        self._writing = threading.Lock()
        self._files: list[Path] = []  # looked for only until one is found
        self._pending: Future[set[int]] | None = None
        self._last_step = 0
        self._last_time = time.monotonic()
        if is_writer:
            in_background(self._write)

    @classmethod
    def for_this_rank(cls, recorder: Recorder) -> "SaveNotices | None":
        """Return None for a job of one process."""
        identity = rank_facts()
        if identity["world_size"] < 2 or recorder.folder is None:
            return None
        return cls(recorder.folder, is_writer=identity["rank"] == 0)

    def announce(self, step: int) -> None:
        """Say that this rank has saved in a step."""
        if self._is_writer:
            self._saved.append(step)
            in_background(self._write)

    def poll(self, step: int) -> set[int]:
        """Return the steps in which rank 0 has saved, if they have just been read. Never waits."""
        if self._pending is not None:
            if not self._pending.done():
                return set()
            pending, self._pending = self._pending, None
            return pending.result()
        now = time.monotonic()
        is_due = step >= self._last_step + _POLL_STEPS or now >= self._last_time + _POLL_SECONDS
        if is_due and not self._is_writer:
            self._last_step, self._last_time = step, now
            self._pending = in_background(self._read)
        return set()

    def read_at_the_end(self) -> set[int]:
        """Return the steps in which rank 0 has saved, unless the folder does not answer."""
        if self._is_writer:
            return set()
        reading = in_background(self._read)
        return reading.result() if ends_within(reading, _WAIT_AT_THE_END_SECONDS) else set()

    def _write(self) -> None:
        """A lost notice costs one checkpoint's mark, and the planning of a replay says so."""
        with self._writing, contextlib.suppress(OSError):
            draft = self._folder / f"{_FILE_NAME}.tmp"
            draft.write_text(json.dumps(list(self._saved)))
            draft.rename(self._folder / _FILE_NAME)

    def _read(self) -> set[int]:
        steps: set[int] = set()
        try:
            self._files = self._files or list(self._folder.parent.glob(f"*/{_FILE_NAME}"))
            for path in self._files:
                steps.update(json.loads(path.read_text()))
        except (OSError, ValueError):  # its launch has ended
            self._files = []
        return steps
