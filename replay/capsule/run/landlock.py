"""Takes away what a capsule's process has no use for, in case a capsule misleads a torch kernel.

This file uses only the standard library. It must run before NumPy or torch is imported, since
threads that have started already would stay unconfined.
"""

import contextlib
import sys
import tempfile


def confine_this_process() -> bool:
    """Forbid writing files, TCP and signalling other processes. Return whether Linux could."""
    if sys.platform != "linux":
        return False
    from ranktrace._replay.sandbox.launcher import rulesets

    # Its first call writes a file. torch imports dill if that is installed, and dill calls it.
    tempfile.gettempdir()
    try:
        abi = rulesets.abi_version()
        writes = rulesets.WRITE_FILE
        if abi >= rulesets.ABI_WITH_TRUNCATE:
            writes |= rulesets.TRUNCATE
        network = rulesets.BIND_TCP | rulesets.CONNECT_TCP if abi >= rulesets.ABI_WITH_TCP else 0
        scopes = rulesets.SOCKETS_AND_SIGNALS if abi >= rulesets.ABI_WITH_SCOPES else 0
        ruleset = rulesets.LandlockRuleset(writes | rulesets.CHANGE_ENTRIES, network, scopes)
        for folder in ("/dev", "/proc"):  # a GPU's driver writes there
            with contextlib.suppress(FileNotFoundError):
                ruleset.allow_below(folder, writes)
        ruleset.enforce()
    except OSError:
        return False
    return True
