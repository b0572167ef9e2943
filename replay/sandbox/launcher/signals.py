"""Decides whether a sandboxed process may send a signal.

A signal for a process outside the replay is dropped, and the sender is told that it was sent.
"""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from ranktrace._replay.sandbox.launcher import processes
from ranktrace._replay.sandbox.launcher.seccomp import InterceptedCall

_EVERY_PROCESS = -1


class SignalPolicy:
    """Decides on intercepted signals. `report` gets a description of each blocked one."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._blocked_targets: set[int] = set()

    def decide(self, call: InterceptedCall) -> int | None:
        """Return None to deliver the signal, 0 to drop it silently, or the errno with which it
        fails.
        """
        if os.readlink(f"/proc/{call.pid}/ns/pid") != os.readlink("/proc/self/ns/pid"):
            return None  # in a PID namespace that the script made, it can name only its own
        target = _target(call)
        number = call.integer(2 if call.name in ("tgkill", "rt_tgsigqueueinfo") else 1)
        if number == 0:
            # This only asks whether the process exists. A script that has signalled it may be
            # waiting for it to end.
            return errno.ESRCH if target in self._blocked_targets else None
        if target == 0:  # its own process group, in the session that the supervisor began for it
            return None
        if target == _EVERY_PROCESS:
            self._report("a signal to all processes")
            return 0
        if target < 0:
            name = f"process group {-target}"
            receivers = processes.members_of(-target)
        else:
            name = f"process {target}"
            receivers = [target]
        outsiders = [pid for pid in receivers if not processes.is_inside(pid)]
        if receivers and not outsiders:
            return None
        if not any(os.path.exists(f"/proc/{pid}") for pid in outsiders):
            return errno.ESRCH
        self._blocked_targets.update([target, *outsiders])
        self._report(f"a signal to {name}")
        return 0


def _target(call: InterceptedCall) -> int:
    """Return the signal's receiver, as the first argument of kill(2) would name it."""
    if call.name != "pidfd_send_signal":
        return call.integer(0)
    for line in Path(f"/proc/{call.pid}/fdinfo/{call.integer(0)}").read_text().splitlines():
        if line.startswith("Pid:") and int(line.split()[1]) > 0:
            return int(line.split()[1])
    raise OSError(errno.ESRCH, "the process has ended")
