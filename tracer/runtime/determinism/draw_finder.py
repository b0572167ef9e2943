"""Finds out which torch function draws random numbers in a forward pass that should not.

Python's profiler hook sees the calls and, unlike a dispatch mode, cannot change a result. It is
slow, so it is used for one call of a module, and only if that module was seen to draw.
"""

import sys
from types import FrameType
from typing import Any

from ranktrace._tracer.runtime.determinism.rng import generator_hashes
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.torch_private.tensors import hide_from_dynamo

_MOST_CALLS = 200_000  # a few seconds


class DrawFinder:
    def __init__(self) -> None:
        self.found: dict[str, Stack] = {}
        self._state = generator_hashes()
        self._calls = 0

    def start(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._on_call)

    def stop(self) -> None:
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)

    def _on_call(self, _frame: FrameType, event: str, function: Any) -> None:
        if event != "c_return":
            return
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self.stop()
        with handlers_deferred():
            try:
                if (state := generator_hashes()) != self._state:
                    self._state = state
                    self.found.setdefault(function.__name__, current_stack())
            except Exception:  # it would surface in the user's code
                self.stop()


hide_from_dynamo(DrawFinder._on_call, callees_too=True)
