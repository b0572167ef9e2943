"""Runs the user's command as if nothing stood between it and the shell.

`trace record` is the command's parent, so it has to forward the signals that it gets. Each must
reach the command exactly once, since a second Ctrl-C means more than the first.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import HEARTBEAT_SECONDS

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Schedulers warn of a time limit with USR1 or USR2.
_FORWARDED_SIGNALS = (*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)

# Not Python, which `pkill python` would hit. `cat` ends when its pipe closes, even after a SIGKILL.
_SENTINEL_COMMAND = ["/bin/sh", "-c", "ulimit -c 0; exec cat"]
_SENTINEL_WAIT_SECONDS = 0.2  # a scheduler signals one process after another


class CommandExit(NamedTuple):
    """How the user's command ended."""

    exit_status: int  # negative if that signal ended it
    interrupted: bool  # whether it had been told to stop


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    on_late_stop: Callable[[], None],
    should_terminate: Callable[[], bool] = lambda: False,
) -> CommandExit:
    """Run `command` until it ends, and forward signals to it.

    Once `should_terminate` returns True, the command gets one SIGTERM, as from a scheduler.

    Our handlers stay when the command has ended, so that no signal changes the exit status. From
    then on a signal to stop calls `on_late_stop`, and a scheduler's warning is ignored.
    """
    received: list[int] = []
    received_before_start: list[int] = []
    process: subprocess.Popen[bytes] | None = None

    def forward(number: int, _frame: FrameType | None) -> None:
        if process is not None and process.returncode is not None:
            if number in _STOP_SIGNALS:
                on_late_stop()
            return
        received.append(number)
        if process is None:
            received_before_start.append(number)
            return
        command_has_it = sentinel.also_received(number) and _is_in_our_group(process)
        if not command_has_it:
            process.send_signal(number)

    with contextlib.closing(SignalSentinel()) as sentinel:
        with contextlib.ExitStack() as restore_handlers:  # only if the command does not start
            for number in _FORWARDED_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    previous = signal.signal(number, forward)
                    restore_handlers.callback(signal.signal, number, previous)
            process = _start_command(command, environment)
            restore_handlers.pop_all()
        for early in received_before_start:
            process.send_signal(early)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(HEARTBEAT_SECONDS)
                return CommandExit(status, any(number in _STOP_SIGNALS for number in received))
            sentinel.restart_if_dead()
            if should_terminate() and signal.SIGTERM not in received:
                received.append(signal.SIGTERM)
                process.terminate()


def ignore_signals() -> None:
    """Ignore the forwarded signals for the rest of this process's life.

    A handler would not do: Python puts back a handled signal's default action as it shuts down.
    """
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _start_command(
    command: Sequence[str], environment: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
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


class SignalSentinel:
    """Tells a signal that was sent to this process alone from one that went to its whole group.

    A terminal, `timeout` and schedulers signal the group, and `kill` signals one process. The
    signal does not say which. So an idle child process waits in our group, and dies of the signals
    that reach it too.
    """

    def __init__(self) -> None:
        self._process = _start_idle_process()

    def also_received(self, number: int) -> bool:
        """Return whether the signal that this process has just received went to the whole group."""
        process = self._process
        if process is None:
            return False
        try:
            status = process.wait(_SENTINEL_WAIT_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.restart_if_dead()
        return status == -number

    def restart_if_dead(self) -> None:
        """Replace the idle process if it has died.

        Call this regularly, or a signal to the idle process alone is taken for a later signal.
        """
        process = self._process
        if process is not None and process.poll() is not None:
            self._process = _start_idle_process()
            _kill(process)

    def close(self) -> None:
        """End the idle process."""
        if self._process is not None:
            _kill(self._process)


def _start_idle_process() -> "subprocess.Popen[bytes] | None":
    try:
        return subprocess.Popen(
            _SENTINEL_COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with process:  # closes its pipe, and waits for it
        process.kill()
