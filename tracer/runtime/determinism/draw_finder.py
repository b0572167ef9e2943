"""Finds which torch function draws random numbers in a forward pass in eval mode.

Python's profiler hook sees the calls and, unlike a dispatch mode, cannot change a result. It is
slow, so the probe `modules` uses it for one call of a module, and only if that module draws.
"""

import sys
from types import FrameType
from typing import Any

from ranktrace._tracer.runtime.determinism.rng import generator_hashes
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

_MAX_CALLS = 200_000  # a few seconds


class DrawFinder:
    """Compares torch's generators after each call of a C function, from `start` until `stop`."""

    def __init__(self) -> None:
        self.found: dict[str, Stack] = {}  # where each function first drew, by its name
        self._hashes = generator_hashes()
        self._calls = 0

    def start(self) -> None:
        """Begin to watch, unless the program has a profiler of its own."""
        if sys.getprofile() is None:
            sys.setprofile(self._on_call)

    def stop(self) -> None:
        """Stop watching. This is harmless if the finder never started."""
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)

    def _on_call(self, _frame: FrameType, event: str, function: Any) -> None:
        if event != "c_return":
            return
        self._calls += 1
        if self._calls > _MAX_CALLS:
            self.stop()
        with handlers_deferred():
            try:
                hashes = generator_hashes()
                if hashes != self._hashes:
                    self._hashes = hashes
                    self.found.setdefault(function.__name__, current_stack())
            except Exception:  # it would surface in the user's code
                self.stop()


hide_from_dynamo(DrawFinder._on_call, callees_too=True)
