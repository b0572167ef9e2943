"""The Landlock method: the kernel refuses every write outside a few folders."""

import errno
import os
import stat
from contextlib import suppress

from ranktrace._replay.sandbox.launcher import rulesets
from ranktrace._replay.sandbox.launcher.plan import (
    ONLY_PYTHON_IS_REDIRECTED,
    SHARED_MEMORY,
    SandboxPlan,
)
from ranktrace._replay.sandbox.launcher.rulesets import (
    MAKE_FILE,
    REMOVE_FILE,
    TRUNCATE,
    WRITE_FILE,
    LandlockRuleset,
)

_ALL_WRITES = WRITE_FILE | TRUNCATE | rulesets.CHANGE_ENTRIES | rulesets.MOVE_ENTRIES


def enter(plan: SandboxPlan, is_supervised: bool) -> list[str]:
    """Confine this process and return the caveats."""
    abi = rulesets.abi_version()
    if abi < rulesets.ABI_WITH_TRUNCATE:
        raise OSError(errno.ENOTSUP, "before Linux 6.2 it lets files be truncated")
    plan.require_cwd_outside_shared_memory()
    close_ports = not is_supervised and not plan.network and abi >= rulesets.ABI_WITH_TCP

    ruleset = LandlockRuleset(_ALL_WRITES, rulesets.CONNECT_TCP if close_ports else 0)
    _allow_writes(ruleset, plan)
    if close_ports:
        # Rules know ports, not hosts, and ranks may meet on any unprivileged port.
        for port in set(range(1024, 65536)).difference(plan.proxy_ports):
            ruleset.allow_connecting(port)
    ruleset.enforce()

    return [
        ONLY_PYTHON_IS_REDIRECTED,
        f"Such code can still change files in {SHARED_MEMORY}, and any file's mode and times.",
    ]


def scope(plan: SandboxPlan) -> bool:
    """Block signals and abstract Unix sockets that lead outside the sandbox.

    Return False if this kernel's Landlock cannot do that.
    """
    try:
        if rulesets.abi_version() < rulesets.ABI_WITH_SCOPES:
            return False
        scopes = rulesets.SIGNALS if plan.network else rulesets.SOCKETS_AND_SIGNALS
        # Any layer of rules forbids moving files between folders, unless it allows that.
        ruleset = LandlockRuleset(rulesets.MOVE_ENTRIES, scopes=scopes)
        ruleset.allow_below("/", rulesets.MOVE_ENTRIES)
        ruleset.enforce()
    except OSError:
        return False
    return True


def _allow_writes(ruleset: LandlockRuleset, plan: SandboxPlan) -> None:
    for folder in (plan.scratch, *plan.writable):
        ruleset.allow_below(folder, _ALL_WRITES)
    ruleset.allow_below("/dev", WRITE_FILE)
    ruleset.allow_below("/proc", WRITE_FILE | TRUNCATE)  # CUDA names its threads there
    with suppress(FileNotFoundError):  # DataLoader workers and NCCL cannot do without it
        ruleset.allow_below(SHARED_MEMORY, WRITE_FILE | TRUNCATE | MAKE_FILE | REMOVE_FILE)
    for file in plan.mps_files:
        ruleset.allow_below(file, WRITE_FILE | TRUNCATE)
    for output in (1, 2):  # may be opened again, as /dev/stdout
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(output).st_mode):
                ruleset.allow_below(f"/proc/self/fd/{output}", WRITE_FILE | TRUNCATE)
