"""The CPU time and memory that the process which runs a capsule may use.

The kernel enforces these limits, so they hold inside torch's C++ code too. docs/capsule.md lists
them for users.
"""

import contextlib
import math
import resource
import signal
import time

import psutil

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.trust import is_trusted
from ranktrace._tracer.format.settings import format_size

_SPARE_BYTES = 2 << 30  # for kernels' workspaces, and the stacks of threads
_TIMES_THE_PEAK = 8  # for the temporaries of kernels, and the copies of their results
_TIMES_THE_INDEX = 60  # what parsed JSON can grow to
# One op gets this much more time for each byte of its storages.
_SECONDS_PER_BYTE = 2e-6
# A small file may declare tensors so large that each op would get hours, so the total is limited by
# the size of the file itself.
_SECONDS_IN_ALL = 600
_SECONDS_PER_BYTE_OF_FILE = 60e-6


def deadline_for(file_size: int) -> float:
    """Return the CPU time of this process at which the whole run is stopped."""
    if is_trusted():
        return math.inf
    return time.process_time() + _SECONDS_IN_ALL + file_size * _SECONDS_PER_BYTE_OF_FILE


def limit_time(seconds: float, size: int = 0, deadline: float = math.inf) -> None:
    """Have SIGPROF kill the process if the coming work, on `size` bytes, takes too long.

    The timer counts CPU time, so suspending the process with Ctrl-Z does no harm.
    """
    allowed = min(seconds + size * _SECONDS_PER_BYTE, deadline - time.process_time())
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if allowed <= 0:
        signal.raise_signal(signal.SIGPROF)
    signal.setitimer(signal.ITIMER_PROF, allowed)


def limit_memory_for_reading(index_size: int) -> None:
    """Allow as much more memory as parsing an index of this size can need."""
    _limit_memory(_SPARE_BYTES + _TIMES_THE_INDEX * index_size)


def limit_memory_for_running(peak: int, *, on_cpu: bool) -> None:
    """Allow enough for a tape whose live storages add up to `peak` bytes, or raise TraceError."""
    free = psutil.virtual_memory().available
    if not on_cpu:
        _limit_memory(free)
    elif peak <= free:
        _limit_memory(_SPARE_BYTES + _TIMES_THE_PEAK * peak)
    else:
        raise TraceError(
            f"the capsule needs {format_size(peak)} of memory, and {format_size(free)} is free"
        )


def lift_memory_limit() -> None:
    """Lift the limit for loading torch and starting a device, which the capsule has no say in."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def forbid_core_dumps() -> None:
    """Keep a crash from writing the capsule's tensors to disk."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _limit_memory(more: int) -> None:
    """Allow `more` bytes beyond those in use, but no more than are free."""
    used = getattr(psutil.Process().memory_info(), "data", None)
    if used is None:  # only Linux says, and only Linux enforces the limit
        return
    wanted = used + min(more, psutil.virtual_memory().available)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with contextlib.suppress(ValueError):  # the hard limit is lower still
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
