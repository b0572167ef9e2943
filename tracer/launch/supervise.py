"""Runs the user's command as if nothing stood between it and the shell."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from ..format.launch import HEARTBEAT_SECONDS

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)  # schedulers warn with USR1 or USR2
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class Ending(NamedTuple):
    exit_status: int  # negative: ended by that signal
    interrupted: bool


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    heartbeat: Callable[[], None],
    is_doomed: Callable[[], bool] = bool,
) -> Ending:
    """Once `is_doomed`, the command gets one SIGTERM, as it would from a scheduler."""
    received: list[int] = []
    # Descriptors stay open: MPI and Slurm hand their own to the rank.
    process = subprocess.Popen(command, env=environment, close_fds=False)

    def pass_on(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        # The terminal has already sent it to the whole group; a second Ctrl-C means more.
        if not (number in _FROM_KEYBOARD and _in_foreground()):
            process.send_signal(number)

    handled = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, pass_on) for number in handled}
    try:
        while True:
            try:
                status = process.wait(HEARTBEAT_SECONDS)
            except subprocess.TimeoutExpired:
                heartbeat()
                if is_doomed() and signal.SIGTERM not in received:
                    pass_on(signal.SIGTERM, None)
            else:
                return Ending(status, any(number in _STOP_SIGNALS for number in received))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
