"""Keeps the program's signal handlers from running inside the recorder.

Python runs a handler wherever the main thread happens to be. Inside the recorder, an exception
from it would be taken for our own failure, and never reach the program. So each handler is
wrapped, and waits until the recorder returns, as it would wait for a call into C.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# We patch the C module beneath `signal`, so that `from signal import signal` is covered too.
_set_handler = _signal.signal
_get_handler = _signal.getsignal
_SIGACTION_BYTES = 512  # more than `struct sigaction` has on any platform


class _Deferral(threading.local):
    def __init__(self) -> None:
        self.depth = 0  # handlers wait while it is above zero
        self.signals: list[int] = []  # whose handlers wait


deferral = _Deferral()  # `Recorder.guarded` changes it directly, which saves two calls


class _DeferringHandler:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not deferral.depth:
            self.handler(number, frame)
        elif number not in deferral.signals:
            deferral.signals.append(number)


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """Make handlers wait, for code of ours that catches exceptions outside `Recorder.guarded`."""
    deferral.depth += 1
    try:
        yield
    finally:
        deferral.depth -= 1
        run_deferred_handlers()


def run_deferred_handlers() -> None:
    """Run all handlers that have waited, even if one raises, unless they must wait further."""
    if deferral.depth or not deferral.signals:
        return
    number = deferral.signals.pop(0)
    try:
        handler = _get_handler(number)
        if isinstance(handler, _DeferringHandler):  # an earlier handler may have removed it
            handler(number, sys._getframe(1))
    finally:
        run_deferred_handlers()


def wrap_handlers() -> None:
    """Wrap the installed handlers, and all later ones. The program only ever sees its own."""
    _signal.signal = _set_wrapped
    _signal.getsignal = _get_unwrapped
    if threading.current_thread() is not threading.main_thread():
        return  # no other thread may install a handler
    for number in _signal.valid_signals():
        if _needs_wrapper(_get_handler(number)):
            with _sigaction_preserved(number):
                _set_handler(number, _DeferringHandler(_get_handler(number)))


@contextlib.contextmanager
def stops_ignored() -> Iterator[None]:
    """Ignore signals that would kill the process, while we write after the program's end.

    Without the recorder the process would be gone by then, and have ended well.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (_signal.SIGTERM, _signal.SIGHUP, _signal.SIGUSR1, _signal.SIGUSR2):
                if _get_handler(number) == _signal.SIG_DFL:
                    stack.enter_context(_sigaction_preserved(number))
                    previous = _set_handler(number, _signal.SIG_IGN)
                    stack.callback(_set_handler, number, previous)
        yield


@contextlib.contextmanager
def _sigaction_preserved(number: int) -> Iterator[None]:
    """Restore what `siginterrupt`, faulthandler or a C library has set, which `signal` resets."""
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    try:
        yield
    finally:
        sigaction(number, action, None)


@functools.wraps(_set_handler)
def _set_wrapped(number: int, handler: Any, /) -> Any:
    if _needs_wrapper(handler):
        handler = _DeferringHandler(handler)
    return _unwrapped(_set_handler(number, handler))


@functools.wraps(_get_handler)
def _get_unwrapped(number: int, /) -> Any:
    return _unwrapped(_get_handler(number))


def _needs_wrapper(handler: Any) -> bool:
    if isinstance(handler, _DeferringHandler):
        return False
    if handler is _signal.default_int_handler:  # nothing of ours catches KeyboardInterrupt
        return False
    return callable(handler)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _DeferringHandler) else handler
