"""Notices how the process ends: by an exception, by `sys.exit`, or by running to its end.

`runtime/last_events.py` records the events.
"""

import atexit
import multiprocessing.util
import sys
from multiprocessing.process import BaseProcess
from types import TracebackType
from typing import Any

from ranktrace._tracer.runtime.last_events import record_exception, record_exit
from ranktrace._tracer.runtime.patching import Observation, intercept, intercept_subclasses
from ranktrace._tracer.runtime.process.signals import stops_ignored
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    """Hook into each way in which Python, or a child of `multiprocessing`, can end."""
    probe = _ExitProbe(recorder)
    original_excepthook = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not _survives_exceptions():
            recorder.guarded(record_exception, recorder, error)
        original_excepthook(kind, error, traceback)

    def at_exit() -> None:
        recorder.guarded(probe.at_exit)

    def in_forked_child(_: object) -> None:  # such a child ends in `os._exit`, which skips atexit
        multiprocessing.util.Finalize(None, at_exit, exitpriority=0)

    sys.excepthook = excepthook
    intercept(recorder, sys, "exit", probe.sys_exit)
    intercept_subclasses(recorder, BaseProcess, {"run": probe.run_child})
    atexit.register(at_exit)
    multiprocessing.util.register_after_fork(probe, in_forked_child)


class _ExitProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._status = 0

    def sys_exit(self, status: Any = None, /) -> Observation:
        """`mp.spawn`, Hydra and others catch an exception, print it and call `sys.exit(1)`."""
        if isinstance(status, int):
            self._status = int(status)
        else:
            self._status = 0 if status is None else 1
        error = sys.exception()
        if self._status and error:
            record_exception(self._recorder, error)
        yield from ()

    def run_child(self, _process: BaseProcess, /) -> Observation:
        """`multiprocessing` prints a child's exception itself, without the excepthook."""
        try:
            yield
        except GeneratorExit as closing:
            error = closing.__context__
            if error and not isinstance(error, SystemExit):
                self._status = 1
                record_exception(self._recorder, error)

    def at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # set even if the program has its own excepthook
        if error and not _survives_exceptions():
            record_exception(self._recorder, error)
        if self._status or error or not self._recorder.has_started:
            # Signals still apply, since a launcher may be waiting to restart this process.
            record_exit(self._recorder, self._status)
            return
        with stops_ignored():
            record_exit(self._recorder, self._status)


def _survives_exceptions() -> bool:
    """Return whether this is an interactive interpreter or pytest, which outlive exceptions."""
    return hasattr(sys, "ps1") or "_pytest.main" in sys.modules
