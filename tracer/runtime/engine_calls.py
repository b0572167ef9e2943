"""Tells autograd's own threads which call of the engine they work for.

On a GPU, the thread that calls the engine only waits, and a thread of autograd's runs the nodes and
their hooks. That thread has none of the caller's Python frames, nor its `ThreadState`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ranktrace._tracer.runtime.spans import Span, ThreadState
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo


@dataclass(eq=False)
class EngineCall:
    """What the calling thread was in the middle of."""

    frame: FrameType
    span: Span | None
    module: str


class EngineCalls:
    """The calls of the engine that are running, without those that a backward pass makes itself."""

    def __init__(self, thread: ThreadState) -> None:
        self._thread = thread
        self._running: list[EngineCall] = []
        # How many of them our own code has made, as the experiments of `trace verify` do.
        self.own_count = 0

    def run(self, run_backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the engine from outside any backward pass."""
        thread = self._thread
        call = self._describe(sys._getframe(1))
        is_own = thread.busy
        self.own_count += is_own
        self._running.append(call)
        try:
            thread.calls_engine = True
            return run_backward(*args, **kwargs)
        finally:
            thread.calls_engine = False
            self._running.remove(call)
            self.own_count -= is_own

    def served_by_this_thread(self) -> EngineCall | None:
        """On one of autograd's own threads, return the call that it works for.

        torch does not say which that is, so of several calls at once the latest is taken.
        """
        if self._running and not self._thread.calls_engine and inside_autograd_engine():
            return self._running[-1]
        return None

    def _describe(self, frame: FrameType) -> EngineCall:
        thread = self._thread
        return EngineCall(frame, thread.spans[-1] if thread.spans else None, thread.module)


hide_from_dynamo(EngineCalls._describe, callees_too=True)
hide_from_dynamo(EngineCalls.run, callees_too=False)
