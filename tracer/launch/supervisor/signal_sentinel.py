"""Tells a signal that was sent to this process alone from one that went to its whole group.

A terminal, `timeout` and schedulers signal the group, and `kill` one process. The signal does not
say which, so an idle process stands beside this one, and dies of those that reach it too.
"""

import subprocess

# No Python, which `pkill python` would hit. It ends with our end of its pipe, even after a SIGKILL.
_IDLE = ["/bin/sh", "-c", "ulimit -c 0; exec cat"]
_PATIENCE_SECONDS = 0.2  # a scheduler signals one process after another


class SignalSentinel:
    def __init__(self) -> None:
        self._process = _start()

    def also_got(self, number: int) -> bool:
        if (process := self._process) is None:
            return False
        try:
            status = process.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.revive()
        return status == -number

    def revive(self) -> None:
        """Call it now and then, or a signal to the witness alone is taken for a later one."""
        if (process := self._process) is not None and process.poll() is not None:
            self._process = _start()
            _end(process)

    def close(self) -> None:
        if self._process is not None:
            _end(self._process)


def _start() -> "subprocess.Popen[bytes] | None":
    nowhere = subprocess.DEVNULL
    try:
        return subprocess.Popen(_IDLE, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
    except OSError:
        return None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.kill()
