"""Tells the processes of a replay from all others, by reading /proc: the launcher has no psutil."""

import os
from contextlib import suppress
from pathlib import Path

from ranktrace._replay.sandbox.launcher.plan import GUARD_VARIABLE


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def is_inside(pid: int) -> bool:
    """Return whether a process belongs to the replay.

    It does if it descends from this supervisor, which also adopts the command's orphans. Ranks that
    started outside the sandbox have a supervisor each, and are recognised by the variable that
    names their replay's guard script.
    """
    guard = os.environb.get(GUARD_VARIABLE.encode())
    with suppress(OSError):  # it has ended
        while pid > 0:
            pid = parent_of(pid)
            if pid == os.getpid():
                return True
            if guard and _has_variable(pid, GUARD_VARIABLE.encode() + b"=" + guard):
                return True
    return False


def parent_of(pid: int) -> int:
    return int(_status(pid)[1])


def members_of(group: int) -> list[int]:
    """Return the processes of a process group."""
    members = []
    for pid in all_pids():
        with suppress(OSError):
            if int(_status(pid)[2]) == group:
                members.append(pid)
    return members


def is_held_inside(inode: int) -> bool:
    """Return whether a process of the replay has the socket with this inode open."""
    for pid in filter(is_inside, all_pids()):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") == f"socket:[{inode}]":
                        return True
    return False


def _status(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat after the name: state, parent, process group, ...."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()


def _has_variable(pid: int, entry: bytes) -> bool:
    try:
        return entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:  # another user's
        return False
