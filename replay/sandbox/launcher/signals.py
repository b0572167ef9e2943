"""Decides on a signal: one for a process outside the replay seems to be sent, and is dropped."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from ranktrace._replay.sandbox.launcher import processes
from ranktrace._replay.sandbox.launcher.seccomp import Call

_EVERY_PROCESS = -1


class Signals:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._spared: set[int] = set()

    def judge(self, call: Call) -> int | None:
        """The answer, as `seccomp.answer` takes it."""
        if os.readlink(f"/proc/{call.pid}/ns/pid") != os.readlink("/proc/self/ns/pid"):
            return None  # in a PID namespace that the script made, it can name only its own
        target = _target(call)
        number = call.integer(2 if call.name in ("tgkill", "rt_tgsigqueueinfo") else 1)
        if number == 0:
            # This only asks whether the process exists. A script that has signalled it may be
            # waiting for it to end.
            return errno.ESRCH if target in self._spared else None
        if target == 0:  # its own process group, in the session that the supervisor began for it
            return None
        if target == _EVERY_PROCESS:
            self._report("a signal to all processes")
            return 0
        if target < 0:
            name, receivers = f"process group {-target}", processes.members_of(-target)
        else:
            name, receivers = f"process {target}", [target]
        outsiders = [pid for pid in receivers if not processes.is_inside(pid)]
        if receivers and not outsiders:
            return None
        if not any(os.path.exists(f"/proc/{pid}") for pid in outsiders):
            return errno.ESRCH
        self._spared.update([target, *outsiders])
        self._report(f"a signal to {name}")
        return 0


def _target(call: Call) -> int:
    """As kill(2) would name it."""
    if call.name != "pidfd_send_signal":
        return call.integer(0)
    for line in Path(f"/proc/{call.pid}/fdinfo/{call.integer(0)}").read_text().splitlines():
        if line.startswith("Pid:") and int(line.split()[1]) > 0:
            return int(line.split()[1])
    raise OSError(errno.ESRCH, "the process has ended")
