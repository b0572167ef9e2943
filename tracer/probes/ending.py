"""How the process ends: by an exception, by `sys.exit`, or by running to its end."""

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
    ending, excepthook = _Ending(recorder), sys.excepthook

    def note_uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not _survives_exceptions():
            recorder.guarded(record_exception, recorder, error)
        excepthook(kind, error, traceback)

    def at_exit() -> None:
        recorder.guarded(ending.exit)

    def in_forked_child(_: object) -> None:  # these end in os._exit, past atexit
        multiprocessing.util.Finalize(None, at_exit, exitpriority=0)

    sys.excepthook = note_uncaught
    intercept(recorder, sys, "exit", ending.exit_requested)
    intercept_subclasses(recorder, BaseProcess, {"run": ending.child_runs})
    atexit.register(at_exit)
    multiprocessing.util.register_after_fork(ending, in_forked_child)


class _Ending:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._status = 0

    def exit_requested(self, status: Any = None, /) -> Observation:
        """mp.spawn, Hydra and others catch the exception, print it and call sys.exit(1)."""
        self._status = int(status) if isinstance(status, int) else int(status is not None)
        if self._status and (error := sys.exception()):
            record_exception(self._recorder, error)
        yield from ()

    def child_runs(self, _process: BaseProcess, /) -> Observation:
        """multiprocessing prints a child's exception itself, past the excepthook."""
        try:
            yield
        except GeneratorExit as closing:
            if (error := closing.__context__) and not isinstance(error, SystemExit):
                self._status = 1
                record_exception(self._recorder, error)

    def exit(self) -> None:
        # Set whichever excepthook ran.
        if (error := getattr(sys, "last_value", None)) and not _survives_exceptions():
            record_exception(self._recorder, error)
        if self._status or error or not self._recorder.has_started:
            record_exit(self._recorder, self._status)  # a launcher may be waiting to restart it
            return
        with stops_ignored():
            record_exit(self._recorder, self._status)


def _survives_exceptions() -> bool:
    """An interactive interpreter and pytest show an exception and go on."""
    return hasattr(sys, "ps1") or "_pytest.main" in sys.modules
