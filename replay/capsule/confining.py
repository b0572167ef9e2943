"""Takes from the capsule's process what it has no use for, in case a kernel of torch is misled.

It uses only the standard library, since threads that have begun already would stay free.
"""

import contextlib
import os
import struct
import sys

_QUERY_ABI, _RULE_PATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 13))
_BIND_AND_CONNECT = _SOCKETS_AND_SIGNALS = 0b11


def confine() -> bool:
    """Where Linux has Landlock: no more writing to files, no TCP, no signals to others."""
    if sys.platform != "linux":
        return False
    from ..sandbox.launcher.syscalls import call

    try:
        abi = call("landlock_create_ruleset", None, 0, _QUERY_ABI)
        writes = _WRITE_FILE | _TRUNCATE * (abi >= 3)
        others = _BIND_AND_CONNECT * (abi >= 4), _SOCKETS_AND_SIGNALS * (abi >= 6)
        handled = struct.pack("3Q", writes | _CHANGE_ENTRIES, *others)
        ruleset = call("landlock_create_ruleset", handled, len(handled), 0)
        for folder in ("/dev", "/proc"):  # a GPU's driver writes there
            with contextlib.suppress(FileNotFoundError):
                rule = struct.pack("=Qi", writes, handle := os.open(folder, os.O_PATH))
                call("landlock_add_rule", ruleset, _RULE_PATH, rule, 0)
                os.close(handle)
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call("landlock_restrict_self", ruleset, 0)
    except OSError:
        return False
    return True
