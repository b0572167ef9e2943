"""What the recorder must know of the process that it is a guest in."""

import contextlib
import math
import re
import signal
from pathlib import Path
from traceback import walk_tb

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def comes_from_signal_handler(error: BaseException) -> bool:
    """Python runs the program's handlers wherever it happens to be, also inside a probe."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = {
        getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None)
        for each in functions
    }
    return any(frame.f_code in codes for frame, _ in walk_tb(error.__traceback__))


def free_memory() -> float:
    """In bytes, within the container's limit; infinite if unknown."""
    free = math.inf
    with contextlib.suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            free = 1024 * int(match[1])
    # A container's usage counts its page cache and so says little. Half its limit stands in.
    for limit in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" where there is no limit
            free = min(free, int(Path(limit).read_text()) / 2)
    return free
