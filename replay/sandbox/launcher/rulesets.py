"""A thin wrapper of Landlock's system calls. See landlock(7)."""

import os
import struct

from ranktrace._replay.sandbox.launcher import syscalls

WRITE_FILE, REMOVE_FILE, MAKE_FILE, TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14
CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 13))  # removing and making each kind
MOVE_ENTRIES = 1 << 13
BIND_TCP, CONNECT_TCP = 1 << 0, 1 << 1
SIGNALS, SOCKETS_AND_SIGNALS = 0b10, 0b11  # that reach processes outside
ABI_WITH_TRUNCATE, ABI_WITH_TCP, ABI_WITH_SCOPES = 3, 4, 6

_QUERY_ABI = 1
_RULE_PATH, _RULE_PORT = 1, 2


def abi_version() -> int:
    """Return the kernel's version of Landlock. Raise OSError if it has none."""
    return syscalls.call("landlock_create_ruleset", None, 0, _QUERY_ABI)


class LandlockRuleset:
    """Kinds of access that a process gives up, with the exceptions that are added to it."""

    def __init__(self, files: int, network: int = 0, scopes: int = 0) -> None:
        """Each argument is a mask of the accesses to refuse."""
        handled = struct.pack("3Q", files, network, scopes)
        self._handle = syscalls.call("landlock_create_ruleset", handled, len(handled), 0)

    def allow_below(self, path: str, access: int) -> None:
        handle = os.open(path, os.O_PATH)
        try:
            self._add(_RULE_PATH, struct.pack("=Qi", access, handle))
        finally:
            os.close(handle)

    def allow_connecting(self, port: int) -> None:
        self._add(_RULE_PORT, struct.pack("QQ", CONNECT_TCP, port))

    def enforce(self) -> None:
        """Apply the rules to this thread, and to all threads and processes that it starts."""
        syscalls.forbid_new_privileges()
        syscalls.call("landlock_restrict_self", self._handle, 0)

    def _add(self, kind: int, rule: bytes) -> None:
        syscalls.call("landlock_add_rule", self._handle, kind, rule, 0)
