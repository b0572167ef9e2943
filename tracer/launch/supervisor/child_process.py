"""Runs the user's command as if nothing stood between it and the shell."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import HEARTBEAT_SECONDS
from ranktrace._tracer.launch.supervisor.signal_sentinel import SignalSentinel

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)  # schedulers warn with USR1 or USR2


class CommandExit(NamedTuple):
    exit_status: int  # negative: ended by that signal
    interrupted: bool


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    on_late_stop: Callable[[], None],
    is_doomed: Callable[[], bool] = bool,
) -> CommandExit:
    """Once `is_doomed`, the command gets one SIGTERM, as it would from a scheduler.

    Our handlers stay when the command has ended, so that no signal changes the exit status.
    From then on a signal to stop calls `on_late_stop`, and a scheduler's warning is ignored.
    """
    received: list[int] = []
    too_early: list[int] = []
    process: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, _frame: FrameType | None) -> None:
        if process is not None and process.returncode is not None:
            if number in _STOP_SIGNALS:
                on_late_stop()
            return
        received.append(number)
        if process is None:
            too_early.append(number)
        # A second Ctrl-C means more than the first, so none may arrive twice.
        elif not (witness.also_got(number) and _is_in_our_group(process)):
            process.send_signal(number)

    with contextlib.closing(SignalSentinel()) as witness, contextlib.ExitStack() as stack:
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        process = _start(command, environment)
        stack.pop_all()
        for early in too_early:
            process.send_signal(early)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(HEARTBEAT_SECONDS)
                return CommandExit(status, any(number in _STOP_SIGNALS for number in received))
            witness.revive()
            if is_doomed() and signal.SIGTERM not in received:
                received.append(signal.SIGTERM)
                process.terminate()


def ignore_signals() -> None:
    """Call it last. Python puts back the default action of a handled signal as it shuts down."""
    for number in _PASSED_ON:
        signal.signal(number, signal.SIG_IGN)


def _start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        # Descriptors stay open: MPI and Slurm hand their own to the rank.
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise TraceError(f"cannot start '{command[0]}': {error.strerror}") from error


def _is_in_our_group(process: "subprocess.Popen[bytes]") -> bool:
    try:
        return os.getpgid(process.pid) == os.getpgrp()
    except ProcessLookupError:
        return False
