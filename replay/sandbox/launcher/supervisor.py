"""Stays as the command's parent, and decides on each signal and connection that it attempts."""

import errno
import functools
import os
import queue
import resource
import select
import signal
import socket
import struct
import threading
from contextlib import suppress
from typing import NoReturn

from ranktrace._replay.sandbox.launcher import seccomp, syscalls
from ranktrace._replay.sandbox.launcher.connections import Connections
from ranktrace._replay.sandbox.launcher.plan import SandboxPlan
from ranktrace._replay.sandbox.launcher.signals import Signals

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def obstacle() -> str | None:
    """Why supervising would not work here, as tried on a child that does nothing else."""
    wait_end, release_end = os.pipe()
    child = os.fork()
    if child == 0:
        status = errno.EINVAL
        try:
            os.close(release_end)
            os.read(wait_end, 1)
            seccomp.install(network=False)
            status = 0
        except OSError as error:
            status = error.errno or status
        finally:
            os._exit(status)
    try:
        os.close(os.open(f"/proc/{child}/mem", os.O_RDONLY))
    except OSError as error:
        return f"reading a child's memory: {error.strerror}"
    finally:
        os.close(release_end)
        os.close(wait_end)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        return f"seccomp: {os.strerror(status if status > 0 else errno.EPERM)}"
    return None


def start(plan: SandboxPlan) -> None:
    """Returns in a new, supervised process. The caller's process ends when and as that one does."""
    syscalls.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        ours.close()
        _submit(theirs, plan)
        return
    theirs.close()
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _frame: os.kill(child, received))
    for listener in socket.recv_fds(ours, 1, 1)[1]:  # none if the child has failed
        threading.Thread(target=_serve, args=(listener, plan), daemon=True).start()
    while True:
        pid, status = os.wait()  # also for the orphans
        if pid == child:
            _end_with(os.waitstatus_to_exitcode(status))


def _submit(channel: socket.socket, plan: SandboxPlan) -> None:
    syscalls.call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.setsid()  # so that no process group has members both inside and outside
    # The filter would hold the very message that hands it over, so a thread without it sends that.
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
    sender = threading.Thread(
        target=lambda: socket.send_fds(channel, [b"!"], [listeners.get()]), daemon=True
    )
    sender.start()
    listeners.put(seccomp.install(plan.network))
    sender.join()


def _serve(listener: int, plan: SandboxPlan) -> None:
    @functools.cache
    def report(attempt: str) -> None:
        with suppress(OSError), open(plan.blocked_file, "a", errors="replace") as file:
            print(attempt, file=file)

    signals, connections = Signals(report), Connections(report)
    arrivals = select.poll()
    arrivals.register(listener, select.POLLIN)
    try:
        while not arrivals.poll()[0][1] & select.POLLHUP:
            with suppress(FileNotFoundError, InterruptedError):  # the caller no longer waits
                call = seccomp.receive(listener)
                judge = signals.judge if call.name in seccomp.SIGNAL_CALLS else connections.judge
                try:
                    error = judge(call)
                except OSError as failure:
                    error = failure.errno or errno.EPERM
                except (ValueError, OverflowError, struct.error):  # a malformed address
                    error = errno.EINVAL
                seccomp.answer(listener, call, error)
    finally:
        os.close(listener)  # from now on the calls fail, and do not wait for ever


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
