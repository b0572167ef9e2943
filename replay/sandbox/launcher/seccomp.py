"""A seccomp filter that suspends each signal and connection until the supervisor has decided on it.

See seccomp_unotify(2).
"""

import errno
import fcntl
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from ranktrace._replay.sandbox.launcher import syscalls

SIGNAL_CALLS = (
    "kill",
    "tkill",
    "tgkill",
    "rt_sigqueueinfo",
    "rt_tgsigqueueinfo",
    "pidfd_send_signal",
)

_MACHINES = ("x86_64", "aarch64")
_ARCHITECTURES = (0xC000003E, 0xC00000B7)  # AUDIT_ARCH_* of each machine
_NUMBERS = {  # of each system call on each machine
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "io_uring_setup": (425, 425),
    "seccomp": (317, 277),
}

# Classic BPF: instructions, offsets into struct seccomp_data, and what a filter may return.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_AT_NUMBER, _AT_ARCHITECTURE, _AT_SIXTH_ARGUMENT = 0, 4, 56
_ALLOW, _NOTIFY, _NOT_IMPLEMENTED = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS

_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")


class InterceptedCall(NamedTuple):
    """A system call of a sandboxed thread, which waits for the supervisor's answer."""

    id: int
    pid: int  # of the calling thread
    name: str
    arguments: list[int]

    def integer(self, index: int) -> int:
        """Return an argument of C's type int, ignoring the upper half of its register."""
        low = self.arguments[index] & 0xFFFFFFFF
        return int.from_bytes(low.to_bytes(4, "little"), "little", signed=True)

    def memory(self, address: int, size: int) -> bytes:
        """Read from the memory of the calling process."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)


def install(network: bool) -> int:
    """Filter this thread and all that it starts. Return the descriptor at which calls arrive."""
    if os.uname().machine not in _MACHINES:
        raise OSError(errno.ENOTSUP, f"there is no filter for {os.uname().machine}")
    steps = [
        (_LOAD, 0, 0, _AT_ARCHITECTURE),
        (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURES[_MACHINES.index(os.uname().machine)]),
        (_RETURN, 0, 0, _NOT_IMPLEMENTED),  # a 32-bit program, whose calls have other numbers
        (_LOAD, 0, 0, _AT_NUMBER),
    ]
    for name in SIGNAL_CALLS:
        steps += _returning(_NOTIFY, name)
    if not network:
        steps += _returning(_NOT_IMPLEMENTED, "io_uring_setup")  # it connects unseen
        # send() is sendto() with an address of length 0. Ranks call it often, so it passes at once.
        steps += [
            (_JUMP_IF_EQUAL, 0, 4, _number("sendto")),
            (_LOAD, 0, 0, _AT_SIXTH_ARGUMENT),
            (_JUMP_IF_EQUAL, 0, 1, 0),
            (_RETURN, 0, 0, _ALLOW),
            (_RETURN, 0, 0, _NOTIFY),
        ]
        for name in ("connect", "sendmsg", "sendmmsg"):
            steps += _returning(_NOTIFY, name)
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = b"".join(struct.pack("HBBI", *step) for step in steps)
    program = struct.pack("HP", len(steps), syscalls.address_of(code))

    syscalls.forbid_new_privileges()
    number = _number("seccomp")
    with suppress(OSError):  # from Linux 5.19, signals do not interrupt a call that is suspended
        return syscalls.call(number, _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    return syscalls.call(number, _SET_MODE_FILTER, _NEW_LISTENER, program)


def receive(listener: int) -> InterceptedCall:
    """Wait for the next intercepted call."""
    buffer = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _RECEIVE, buffer)
    identifier, pid, number, *arguments = _NOTIFICATION.unpack(buffer)
    name = next(name for name in _NUMBERS if _number(name) == number)
    return InterceptedCall(identifier, pid, name, arguments)


def answer(listener: int, call: InterceptedCall, error: int | None) -> None:
    """Let the call go ahead if `error` is None. Otherwise it only returns that errno, which may be
    0.
    """
    if error is None:
        response = struct.pack("=QqiI", call.id, 0, 0, _CONTINUE)
    else:
        response = struct.pack("=QqiI", call.id, 0, -error, 0)
    fcntl.ioctl(listener, _SEND, response)


def _returning(action: int, name: str) -> list[tuple[int, int, int, int]]:
    """Return the BPF instructions that give `action` for the system call `name`."""
    return [(_JUMP_IF_EQUAL, 0, 1, _number(name)), (_RETURN, 0, 0, action)]


def _number(name: str) -> int:
    return _NUMBERS[name][_MACHINES.index(os.uname().machine)]
