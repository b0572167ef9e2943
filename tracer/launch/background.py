"""Runs work that touches the run's folder on a thread, because that folder may stop answering."""

import _thread
import signal
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")


def start_thread(work: Callable[[], object]) -> bool:
    """Start a thread that `threading` does not list and that Python's exit does not wait for.

    Returns False if none can be started, as when Python is ending.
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
    """If no thread can be started, the work is done before this returns."""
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
    return bool(wait([future], seconds).done)
