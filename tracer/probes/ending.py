"""How the process ends: its exception, its exit, and the weights and gradients that it leaves.

A killed process runs none of this, and its trace is whole without it.
"""

import atexit
import multiprocessing.util
import sys
from types import TracebackType
from typing import Any

from ..format.vocabulary import Kind, Role
from ..runtime.patching import Observation, intercept
from ..runtime.recorder import Recorder
from ..runtime.stacks import traceback_stack
from ..runtime.weights import gradients, read_weights

_LONGEST_MESSAGE = 2000


def install(recorder: Recorder) -> None:
    ending, excepthook = _Ending(recorder), sys.excepthook

    def note_uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        recorder.guarded(ending.exception, error)
        excepthook(kind, error, traceback)

    def at_exit() -> None:
        recorder.guarded(ending.exit)

    def in_forked_child(_: object) -> None:  # these end in os._exit, past atexit
        multiprocessing.util.Finalize(None, at_exit, exitpriority=0)

    sys.excepthook = note_uncaught
    intercept(recorder, sys, "exit", ending.exit_requested)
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
            self.exception(error)
        yield from ()

    def exception(self, error: BaseException) -> None:
        recorder = self._recorder
        if recorder.has_started and recorder.is_first_mention(Kind.EXCEPTION):
            details = {"message": str(error)[:_LONGEST_MESSAGE]}
            stack = traceback_stack(error.__traceback__)
            recorder.event(Kind.EXCEPTION, type(error).__name__, details, stack=stack)

    def exit(self) -> None:
        recorder = self._recorder
        if not recorder.has_started or not recorder.is_first_mention(Kind.EXIT):
            return
        # Set whichever excepthook ran; in an interactive session it ended nothing.
        if (error := getattr(sys, "last_value", None)) and not _survives_exceptions():
            self.exception(error)
        event = recorder.event(Kind.EXIT, details={"status": self._status}, stack=())
        for model in recorder.catalog.models():
            read_weights(recorder, event, model)
        recorder.read(event, Role.GRADIENT, gradients(recorder.catalog.all_parameters()))
        recorder.log.drain()


def _survives_exceptions() -> bool:
    return hasattr(sys, "ps1") or "pytest" in sys.modules
