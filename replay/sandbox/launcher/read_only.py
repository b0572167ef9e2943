"""The read-only method: in a private mount namespace, every mount is made read-only.

It needs neither overlayfs nor Landlock, so it works on the old kernels of many clusters.
"""

import errno
import os
from contextlib import suppress

from ranktrace._replay.sandbox.launcher import syscalls
from ranktrace._replay.sandbox.launcher.mounts import Mount, mount_table
from ranktrace._replay.sandbox.launcher.plan import (
    ONLY_PYTHON_IS_REDIRECTED,
    SHARED_MEMORY,
    SandboxPlan,
    is_within,
)

# A remount must repeat these options. Without privileges, the kernel refuses to clear them.
_KEPT_FLAGS = {"nosuid": 0x2, "nodev": 0x4, "noexec": 0x8, "nosymfollow": 0x100}


def protect_files(plan: SandboxPlan) -> list[str]:
    """Leave only the plan's folders writable, and return the caveats."""
    plan.require_cwd_outside_shared_memory()
    # DataLoader workers and NCCL cannot do without shared memory.
    candidates = [plan.scratch, *plan.writable, os.path.realpath(SHARED_MEMORY), *plan.mps_files]
    writable: list[str] = []
    for path in sorted(filter(os.path.exists, candidates)):
        if not is_within(path, writable):
            syscalls.bind(path, path)  # a mount of its own, which can stay writable
            writable.append(path)

    mounts = {}
    for path, mount in mount_table().items():
        if "ro" not in mount.options and not is_within(path, [*writable, "/proc"]):
            mounts[path] = mount
    for path, mount in mounts.items():
        # This fails for a mount that another one covers. What counts is the outcome.
        with suppress(OSError):
            _remount_read_only(path, mount)
    for path, mount in mounts.items():
        # An automount point holds no files, and looking at it would try to mount it.
        if mount.file_system != "autofs" and _is_writable_mount(path):
            raise OSError(errno.EPERM, "cannot be made read-only", path)
    return [ONLY_PYTHON_IS_REDIRECTED, f"Such code can still change files in {SHARED_MEMORY}."]


def _remount_read_only(path: str, mount: Mount) -> None:
    flags = syscalls.MS_REMOUNT | syscalls.MS_BIND | syscalls.MS_RDONLY
    for option in mount.options:
        flags |= _KEPT_FLAGS.get(option, 0)
    syscalls.call("mount", None, path, None, flags, None)


def _is_writable_mount(path: str) -> bool:
    try:
        return not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:  # stale, covered or closed to the user, so the command cannot reach it either
        return False
