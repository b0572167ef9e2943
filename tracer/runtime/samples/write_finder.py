"""Finds the user's line that changes some data, by looking at the data after each line.

That is slow, so it is done only for a few batches of a dataset that is known to be changed.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ranktrace._tracer.runtime.process.stacks import Stack, stack_from, users_frames

_MAX_LINES = 5000  # about half a second


class WriteFinder:
    """Between `start` and `stop`, finds the first line after which `read` gives another result."""

    def __init__(self, read: Callable[[], object]) -> None:
        self.found: Stack = ()
        self._read = read
        self._before = read()
        self._running: Stack = ()  # the line whose effect has yet to be looked at
        self._lines_left = _MAX_LINES

    def start(self) -> None:
        """Begin the search on this thread, unless a debugger or a coverage tool is at work."""
        if sys.gettrace() is None:
            sys.settrace(self._on_call)

    def stop(self) -> None:
        """End the search."""
        self._lines_left = 0
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if self._lines_left and users_frames(frame)[:1] == [frame]:
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        if not self._lines_left:
            return None
        self._lines_left -= 1
        try:
            if self._read() != self._before:
                self.found = self._running
                self._lines_left = 0
        except Exception:  # it would be raised in the user's line
            self._lines_left = 0
        self._running = stack_from(frame.f_back if event == "return" else frame)
        return self._on_line
