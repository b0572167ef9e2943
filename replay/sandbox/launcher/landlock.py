"""The Landlock method: the kernel refuses every write outside a few folders."""

import errno
import os
import stat
import struct
from contextlib import suppress

from . import syscalls
from .plan import Plan, is_below

_ABI_WITH_TRUNCATE, _ABI_WITH_TCP = 3, 4
_QUERY_ABI = 1
_RULE_PATH, _RULE_PORT = 1, 2
_PR_SET_NO_NEW_PRIVS = 38

_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14
# Bits 4 to 13 are for removing, making and moving each kind of entry.
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | sum(1 << bit for bit in range(4, 14))
_CONNECT_TCP = 1 << 1

_SHARED_MEMORY = "/dev/shm"


def enter(plan: Plan) -> list[str]:
    """Confine this process and return the caveats."""
    abi = syscalls.call("landlock_create_ruleset", None, 0, _QUERY_ABI)
    if abi < _ABI_WITH_TRUNCATE:
        raise OSError(errno.ENOTSUP, "before Linux 6.2 it lets files be truncated")
    if is_below(plan.cwd + "/", os.path.realpath(_SHARED_MEMORY)):
        raise OSError(errno.ENOTSUP, f"it cannot protect a working folder in {_SHARED_MEMORY}")
    close_ports = not plan.network and abi >= _ABI_WITH_TCP

    handled = struct.pack("QQ", _ALL_WRITES, _CONNECT_TCP if close_ports else 0)
    ruleset = syscalls.call("landlock_create_ruleset", handled, len(handled), 0)
    _allow_writes(ruleset, plan)
    if close_ports:
        # Rules know ports, not hosts, and ranks may meet on any unprivileged port.
        for port in set(range(1024, 65536)).difference(plan.proxy_ports):
            rule = struct.pack("QQ", _CONNECT_TCP, port)
            syscalls.call("landlock_add_rule", ruleset, _RULE_PORT, rule, 0)
    syscalls.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    syscalls.call("landlock_restrict_self", ruleset, 0)

    caveats = [
        "Only Python's writes are redirected: those of shell commands and most native code fail.",
        f"Such code can still change files in {_SHARED_MEMORY}, and any file's mode and times.",
    ]
    if not plan.network:
        extent = (
            "Only web and other low TCP ports are closed" if close_ports else "The network is open"
        )
        caveats.append(f"{extent}: a tracker that the script configures itself may be reached.")
    return caveats


def _allow_writes(ruleset: int, plan: Plan) -> None:
    for folder in (plan.scratch, *plan.writable):
        _allow(ruleset, folder, _ALL_WRITES)
    _allow(ruleset, "/dev", _WRITE_FILE)
    _allow(ruleset, "/proc", _WRITE_FILE | _TRUNCATE)  # CUDA names its threads there
    with suppress(FileNotFoundError):  # DataLoader workers and NCCL cannot do without it
        _allow(ruleset, _SHARED_MEMORY, _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE)
    for output in (1, 2):  # may be opened again, as /dev/stdout
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(output).st_mode):
                _allow(ruleset, f"/proc/self/fd/{output}", _WRITE_FILE | _TRUNCATE)


def _allow(ruleset: int, path: str, access: int) -> None:
    handle = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", access, handle)
        syscalls.call("landlock_add_rule", ruleset, _RULE_PATH, rule, 0)
    finally:
        os.close(handle)
