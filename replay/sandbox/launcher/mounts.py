"""Reads this process's table of mounts."""

import os
import re
from typing import NamedTuple


class Mount(NamedTuple):
    """One line of /proc/self/mountinfo."""

    options: list[str]  # of this mount alone, such as `ro` and `nosuid`
    file_system: str


def mount_table() -> dict[str, Mount]:
    """Return the mounts by their paths. Of several at one path, the topmost counts."""
    mounts = {}
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            own_fields, _, file_system_fields = line.partition(b" - ")
            path, options = own_fields.split(b" ")[4:6]
            file_system = os.fsdecode(file_system_fields.split(b" ")[0])
            mounts[_unescape(path)] = Mount(options.decode().split(","), file_system)
    return mounts


def _unescape(path: bytes) -> str:
    """Decode the octal escapes, such as that of a space."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), path))
