"""The parent process of a sandboxed command, which allows or blocks its signals and connections."""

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
from ranktrace._replay.sandbox.launcher.connections import ConnectionPolicy
from ranktrace._replay.sandbox.launcher.plan import SandboxPlan
from ranktrace._replay.sandbox.launcher.signals import SignalPolicy

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
FORWARDED_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def obstacle() -> str | None:
    """Return why supervising cannot work on this machine, or None. It is tried on an idle child."""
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
    """Fork, and return in the child, which is then supervised.

    The parent becomes the supervisor. It forwards signals, and exits with the child's status.
    """
    syscalls.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        ours.close()
        _install_filter(theirs, plan)
        return
    theirs.close()
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda received, _frame: os.kill(child, received))
    for listener in socket.recv_fds(ours, 1, 1)[1]:  # none if the child has failed
        threading.Thread(target=_serve, args=(listener, plan), daemon=True).start()
    while True:
        pid, status = os.wait()  # also for the orphans
        if pid == child:
            exit_like_child(os.waitstatus_to_exitcode(status))


def _install_filter(channel: socket.socket, plan: SandboxPlan) -> None:
    """In the child, install the seccomp filter and send its descriptor to the supervisor."""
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
    """Answer intercepted calls until the last sandboxed process has ended."""

    @functools.cache
    def report(attempt: str) -> None:
        with suppress(OSError), open(plan.blocked_file, "a", errors="replace") as file:
            print(attempt, file=file)

    signals, connections = SignalPolicy(report), ConnectionPolicy(report, plan.services)
    arrivals = select.poll()
    arrivals.register(listener, select.POLLIN)
    try:
        while not arrivals.poll()[0][1] & select.POLLHUP:
            with suppress(FileNotFoundError, InterruptedError):  # the caller no longer waits
                call = seccomp.receive(listener)
                decide = signals.decide if call.name in seccomp.SIGNAL_CALLS else connections.decide
                try:
                    error = decide(call)
                except OSError as failure:
                    error = failure.errno or errno.EPERM
                except (ValueError, OverflowError, struct.error):  # a malformed address
                    error = errno.EINVAL
                seccomp.answer(listener, call, error)
    finally:
        os.close(listener)  # from now on the calls fail, and do not wait for ever


def exit_like_child(status: int) -> NoReturn:
    """Exit with the child's status, or die of its signal if `status` is negative."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
