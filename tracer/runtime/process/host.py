"""What the recorder must know of the process that it is a guest in."""

import contextlib
import math
import re
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
