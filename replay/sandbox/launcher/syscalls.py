"""The Linux system calls that Python 3.11 does not wrap."""

import ctypes
import os
import struct

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_RDONLY, MS_REMOUNT = 0x1, 0x20
MS_BIND, MS_REC, MS_UNBINDABLE, MS_PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000
_MNT_DETACH = 2
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_MOUNT_ATTR_RDONLY = 1
_PR_SET_NO_NEW_PRIVS = 38

# Calls this recent have the same number on x86, Arm, POWER and RISC-V.
_NUMBERS = {
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str | int, *arguments: int | str | bytes | None) -> int:
    """Make a system call, by name or number; on failure raise an OSError that names it."""
    converted = [_to_c(value) for value in arguments]
    if isinstance(name, int):
        result: int = _libc.syscall(ctypes.c_long(name), *converted)
    elif name in _NUMBERS:
        result = _libc.syscall(ctypes.c_long(_NUMBERS[name]), *converted)
    else:
        result = getattr(_libc, name)(*converted)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), name)
    return result


def _to_c(value: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return None if value is None else os.fsencode(value)


def address_of(data: bytes) -> int:
    """Return the address of the bytes, which is valid as long as `data` is alive."""
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def forbid_new_privileges() -> None:
    """Set no_new_privs, which Landlock and seccomp require of an unprivileged process."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def set_propagation(target: str, flags: int) -> None:
    call("mount", None, target, None, flags, None)


def mount_new(kind: str, target: str, options: str | None = None) -> None:
    call("mount", kind, target, kind, 0, options)


def bind(source: str, target: str) -> None:
    call("mount", source, target, None, MS_BIND | MS_REC, None)


def make_read_only(target: str) -> None:
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    call("mount_setattr", _AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))


def detach(target: str) -> None:
    call("umount2", target, _MNT_DETACH)
