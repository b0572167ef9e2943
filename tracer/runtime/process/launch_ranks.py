"""Counts the ranks that share this process's `--max-size`: those of the same `trace record`.

No environment variable says that. One command may start all of a job's ranks, as with
`trace record -- srun`, or one node's, or be one rank itself, as with `srun trace record`.
"""

import contextlib
import os
from concurrent.futures import Future
from pathlib import Path

from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.startup.process_keys import CLAIMS_FOLDER

_WAIT_SECONDS = 0.2  # for a slow folder; until it answers, the last count serves


class LaunchRanks:
    """The number of processes that record into one launch's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 1
        self._counting: Future[None] | None = None

    def count(self) -> int:
        """Return how many have opened their traces by now."""
        if self._counting is None or self._counting.done():
            self._counting = in_background(self._recount)
            ends_within(self._counting, _WAIT_SECONDS)
        return self._count

    def _recount(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
            processes = [each for each in entries if each.is_dir() and each.name != CLAIMS_FOLDER]
            self._count = max(len(processes), 1)
