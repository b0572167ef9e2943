"""Caps a command's CPU time and memory by the size of the files that it reads.

A small crafted file can inflate a thousandfold, or refer to its own rows again and again. So a
command gets a budget with the first run that it opens, each file adds to that, and a timer ends
the command once it has used more. docs/damage.md gives the limits.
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
    """An amount of CPU time and memory, allowed or used. A limit of 0 is not enforced."""

    seconds: float = 0  # of CPU time
    memory: float = 0  # bytes

    def plus(self, rate: "ResourceBudget", count: float) -> "ResourceBudget":
        """Return this budget with `count` times `rate` added."""
        return ResourceBudget(
            self.seconds + count * rate.seconds, self.memory + count * rate.memory
        )


# Far more than a real trace needs. The megabytes are those on disk.
_FOR_A_RUN = ResourceBudget(60, 1e9)
_FOR_A_MEGABYTE = ResourceBudget(20, 300e6)  # of tables
_FOR_A_MEGABYTE_OF_TENSORS = ResourceBudget(0.5, 3e6)
_CHECK_EVERY_SECONDS = 0.1
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

_budget: ResourceBudget | None = None  # None while there is no cap


class _BudgetExceeded(BaseException):
    """It is no Exception, so that it gets past code that catches those."""


def current_budget() -> ResourceBudget | None:
    """Return the budget so far, for a worker to enforce too. None if there is no cap."""
    return _budget


def extend_budget(*, runs: int = 0, stored_bytes: int = 0, tensor_bytes: int = 0) -> None:
    """Add to the budget for runs, tables and whole tensors that are about to be read."""
    global _budget
    if _budget is not None:
        budget = _budget.plus(_FOR_A_RUN, runs)
        budget = budget.plus(_FOR_A_MEGABYTE, stored_bytes / 1e6)
        _budget = budget.plus(_FOR_A_MEGABYTE_OF_TENSORS, tensor_bytes / 1e6)


@contextmanager
def enforce_budget(budget: ResourceBudget | None) -> Iterator[None]:
    """Raise `TraceError` once the block has used more than `budget` and its extensions.

    This takes over a signal, so it is for commands and their workers, and not for the Python API.
    """
    global _budget
    is_main_thread = threading.current_thread() is threading.main_thread()
    if budget is None or trust.is_trusted() or not is_main_thread:
        yield
        return
    before = _used_so_far()

    def check(*_: object) -> None:
        if _budget is None:
            return
        now = _used_so_far()
        if 0 < _budget.seconds < now.seconds - before.seconds:
            raise _BudgetExceeded(f"{_budget.seconds:,.0f} s of CPU time")
        if 0 < _budget.memory < now.memory - before.memory:
            raise _BudgetExceeded(f"{_budget.memory / 1e9:,.1f} GB of memory")

    _budget = budget
    earlier_handler = signal.signal(signal.SIGVTALRM, check)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_EVERY_SECONDS, _CHECK_EVERY_SECONDS)
            yield
        finally:
            _budget = None
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier_handler)
    except _BudgetExceeded as exceeded:  # also if it comes during the cleanup
        raise TraceError(
            f"reading took over {exceeded}, far more than a trace of that size needs; "
            f"if it is your own, set {trust.VARIABLE}=1"
        ) from None


def _used_so_far() -> ResourceBudget:
    """Return this process's CPU time and its peak memory."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return ResourceBudget(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _BYTES_PER_RSS_UNIT)
