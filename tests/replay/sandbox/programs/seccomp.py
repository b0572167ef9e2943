"""Refuse a system call from now on, as a container would."""

import ctypes
import errno
import os
import struct

SYSCALLS = {
    "unshare": {"x86_64": 272, "aarch64": 97}[os.uname().machine],
    "seccomp": {"x86_64": 317, "aarch64": 277}[os.uname().machine],
    "mount_setattr": 442,
    "landlock": 444,
}


def refuse(syscall):
    load_number, jump_if_equal, finish, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, SYSCALLS[syscall]),
        (finish, 0, 0, fail | errno.EPERM),
        (finish, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_long(filter_mode), program) == 0
