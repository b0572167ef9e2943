"""Takes from the capsule's process what it has no use for, in case a kernel of torch is misled.

It uses only the standard library, since threads that have begun already would stay free.
"""

import contextlib
import sys
import tempfile


def confine() -> bool:
    """Where Linux has Landlock: no more writing to files, no TCP, no signals to others."""
    if sys.platform != "linux":
        return False
    from ranktrace._replay.sandbox.launcher import rulesets

    # Its first call writes a file. torch imports dill if that is installed, and dill calls it.
    tempfile.gettempdir()
    try:
        abi = rulesets.abi_version()
        writes = rulesets.WRITE_FILE | rulesets.TRUNCATE * (abi >= rulesets.ABI_WITH_TRUNCATE)
        ruleset = rulesets.Ruleset(
            writes | rulesets.CHANGE_ENTRIES,
            (rulesets.BIND_TCP | rulesets.CONNECT_TCP) * (abi >= rulesets.ABI_WITH_TCP),
            rulesets.SOCKETS_AND_SIGNALS * (abi >= rulesets.ABI_WITH_SCOPES),
        )
        for folder in ("/dev", "/proc"):  # a GPU's driver writes there
            with contextlib.suppress(FileNotFoundError):
                ruleset.allow_below(folder, writes)
        ruleset.enforce()
    except OSError:
        return False
    return True
