"""What the process that runs a capsule may use. The kernel enforces it, also inside C++."""

import contextlib
import math
import os
import resource
import signal
import time

import psutil

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.trust import is_trusted
from ranktrace._tracer.format.settings import format_size

_SLACK = 2 << 30  # for workspaces, and the stacks of threads
_TIMES_THE_PEAK = 8
_TIMES_THE_INDEX = 60  # what parsed JSON can grow to
_SECONDS_PER_BYTE = 2e-6
_SECONDS_IN_ALL, _SECONDS_PER_BYTE_OF_THE_FILE = 600, 60e-6


def deadline_for(file_size: int) -> float:
    """In CPU time. A small file may declare tensors so large that each op earns hours."""
    allowed = _SECONDS_IN_ALL + file_size * _SECONDS_PER_BYTE_OF_THE_FILE
    return math.inf if is_trusted() else time.process_time() + allowed


def limit_time(patience: float, size: int = 0, deadline: float = math.inf) -> None:
    """From now on, for work on this many bytes. It counts CPU time, so Ctrl-Z does no harm."""
    seconds = min(patience + size * _SECONDS_PER_BYTE, deadline - time.process_time())
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if seconds <= 0:
        signal.raise_signal(signal.SIGPROF)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory_for_reading(file_size: int) -> None:
    _limit_memory(_SLACK + _TIMES_THE_INDEX * file_size)


def limit_memory_for_running(peak: int, *, on_cpu: bool) -> None:
    """`peak` is what the tape's storages add up to at most."""
    free = psutil.virtual_memory().available
    if on_cpu and peak > free:
        raise TraceError(
            f"the capsule needs {format_size(peak)} of memory, and {format_size(free)} is free"
        )
    _limit_memory(_SLACK + _TIMES_THE_PEAK * peak if on_cpu else free)


def lift_memory_limit() -> None:
    """For loading torch and starting a device, which the capsule has no say in."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _limit_memory(more: int) -> None:
    used = getattr(psutil.Process(os.getpid()).memory_info(), "data", None)
    if used is not None:  # only Linux says, and only Linux enforces it
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with contextlib.suppress(ValueError):  # the hard limit is lower still
            wanted = used + min(more, psutil.virtual_memory().available)
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
