"""Use `confine` as the replay does, with some system calls refused, as a container would."""

import ctypes
import errno
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

from sandbox import SandboxUnavailable, confine

SYSCALLS = {
    "unshare": {"x86_64": 272, "aarch64": 97}[os.uname().machine],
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


def main(command, cwd, env, writable, network, refused):
    for syscall in refused:
        refuse(syscall)
    try:
        with confine(
            command, cwd=Path(cwd), env=env, writable=[*map(Path, writable)], network=network
        ) as confined:
            done = subprocess.run(
                confined.command,
                cwd=cwd,
                env=confined.env,
                start_new_session=True,
                capture_output=True,
                text=True,
                timeout=180,
            )
    except SandboxUnavailable as error:
        return {"method": None, "reason": str(error)}
    outcome = {"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
    return {"method": confined.method, "caveats": confined.caveats, "env": confined.env, **outcome}


print(json.dumps(main(**json.loads(sys.argv[1]))))
