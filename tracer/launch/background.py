"""Runs work on a background thread, because the run's folder may stop answering.

A write to a stalled network file system can block for minutes. The recorder and `trace record` do
such work here, and wait for it with a timeout.
"""

import _thread
import signal
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")


def start_thread(work: Callable[[], object]) -> bool:
    """Start a thread that `threading` does not list and that Python's exit does not wait for.

    Return False if no thread can be started, as when Python is shutting down.
    """

    def run() -> None:
        # A signal that the kernel gave to a thread inside a stalled call would wait with it.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        return False
    return True


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Run `work` on a new thread, and return a future for its result.

    If no thread can be started, the work is done before this function returns.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    if not start_thread(run):
        run()
    return future


def ends_within(future: Future[Any], seconds: float) -> bool:
    """Wait for `future` for at most `seconds`, and return whether it is done."""
    return bool(wait([future], seconds).done)
