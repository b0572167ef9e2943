"""When a file or folder came to be, which Python's `os.stat` does not say on Linux."""

import ctypes
import functools
import os
import struct
import sys
from typing import Any

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX_SIZE, _BTIME_OFFSET = 256, 80


def birth_time(path: str) -> float | None:
    """None where the file system keeps none, as NFS and Lustre may not."""
    answer, statx = ctypes.create_string_buffer(_STATX_SIZE), _statx()
    if not statx or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return None
    (known,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return float(seconds + nanoseconds / 1e9) if known & _STATX_BTIME and seconds else None


@functools.cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
