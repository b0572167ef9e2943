"""Caps a command's time and memory by the size of the files that it reads.

A small crafted file can inflate a thousandfold, or refer to its own rows again and again.
"""

import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem import trust


class ResourceBudget(NamedTuple):
    seconds: float = 0  # of CPU time
    memory: float = 0  # bytes


_FOR_A_RUN = ResourceBudget(60, 1e9)
_FOR_A_MEGABYTE = ResourceBudget(20, 300e6)
_FOR_A_MEGABYTE_OF_TENSORS = ResourceBudget(0.5, 3e6)
_TICK_SECONDS = 0.1
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024

_granted: ResourceBudget | None = None  # None while there is no cap


class _Exceeded(BaseException):
    """No Exception, so that it gets past whatever forgives one."""


def current_budget() -> ResourceBudget | None:
    return _granted


def extend_budget(*, runs: int = 0, stored_bytes: int = 0, tensor_bytes: int = 0) -> None:
    """`stored_bytes` are those of tables, and `tensor_bytes` those of whole tensors."""
    global _granted
    if _granted is not None:
        rates = zip(_granted, _FOR_A_RUN, _FOR_A_MEGABYTE, _FOR_A_MEGABYTE_OF_TENSORS, strict=True)
        tables, tensors = stored_bytes / 1e6, tensor_bytes / 1e6
        _granted = ResourceBudget(
            *(had + runs * a + tables * b + tensors * c for had, a, b, c in rates)
        )


@contextmanager
def enforce_budget(allowance: ResourceBudget | None) -> Iterator[None]:
    """Nothing is capped until something is granted. It takes a signal, so it is for commands."""
    global _granted
    is_main = threading.current_thread() is threading.main_thread()
    if allowance is None or trust.is_trusted() or not is_main:
        yield
        return
    before = _used()

    def watch(*_: object) -> None:
        seconds, memory = (now - then for now, then in zip(_used(), before, strict=True))
        if _granted and 0 < _granted.seconds < seconds:
            raise _Exceeded(f"{_granted.seconds:,.0f} s of CPU time")
        if _granted and 0 < _granted.memory < memory:
            raise _Exceeded(f"{_granted.memory / 1e9:,.1f} GB of memory")

    _granted, handler = allowance, signal.signal(signal.SIGVTALRM, watch)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
            yield
        finally:
            _granted = None
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler)
    except _Exceeded as exceeded:
        raise TraceError(
            f"reading took over {exceeded}, far more than a trace of that size needs; "
            f"if it is your own, set {trust.VARIABLE}=1"
        ) from None


def _used() -> ResourceBudget:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return ResourceBudget(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _PEAK_UNIT)
