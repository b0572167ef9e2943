"""Lets a command that runs the user's job clean up when it is terminated, as by `timeout`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType


class _Terminated(BaseException):
    """Its argument is the signal's number."""


@contextlib.contextmanager
def cleaning_up_on_termination() -> Iterator[None]:
    """Have SIGTERM and SIGHUP unwind the block, as Ctrl-C does, and then end the process.

    The job has a session of its own, so it would otherwise live on, and keep its GPUs.
    """

    def unwind(number: int, _frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # so that a second one need not wait
        raise _Terminated(number)

    numbers = [signal.SIGTERM, signal.SIGHUP]
    handled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, unwind)
    try:
        yield
    except _Terminated as terminated:
        os.kill(os.getpid(), terminated.args[0])
        raise SystemExit(128 + terminated.args[0]) from None  # a container's first process lives on
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
