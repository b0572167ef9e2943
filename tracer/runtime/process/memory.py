"""Finds how much more host memory this process can use before it, or its job, is killed.

Slurm puts its limits on the cgroups of the job and of the step, some levels above the process's
own. A container has its limit at the top of what it can see. So every level counts.
"""

import contextlib
import math
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC = Path("/proc")
_ESCAPED_CHARACTER = re.compile(r"\\([0-7]{3})")  # as in `\040`, a space in a mount's path


class _CgroupVersion(NamedTuple):
    """What one version of cgroups calls its files, and the keys of `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # the kernel frees it first; tmpfs and pinned memory are not in it


# By the type of their file system. Above `memory.high` a job is not killed, but all but stopped.
_VERSIONS = {
    "cgroup2": _CgroupVersion(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
    "cgroup": _CgroupVersion(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_memory(proc: Path = _PROC) -> float:
    """Return the bytes that are free on the host and within all limits, or infinity if unknown."""
    free = math.inf
    if match := re.search(r"MemAvailable:\s*(\d+) kB", _text_of(proc / "meminfo")):
        free = 1024 * int(match[1])
    for version, folder in _memory_cgroups(proc):
        free = min(free, _free_in_cgroup(version, folder))
    return max(free, 0)


def _memory_cgroups(proc: Path) -> list[tuple[_CgroupVersion, Path]]:
    """Return the folders of this process's cgroup and of all above it that are mounted."""
    own_paths = {}
    for line in _text_of(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own_paths["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own_paths["cgroup"] = PurePosixPath(path)

    found = []
    for line in _text_of(proc / "self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        has_memory = kind == "cgroup2" or "memory" in file_system.split(" ")[-1].split(",")
        if kind not in own_paths or not has_memory:
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        below_root = PurePosixPath()  # stays so if only a cgroup beside ours is mounted
        if own_paths[kind].is_relative_to(root):
            below_root = own_paths[kind].relative_to(root)
        for level in (below_root, *below_root.parents):
            found.append((_VERSIONS[kind], Path(mount_point, level)))
    return found


def _free_in_cgroup(version: _CgroupVersion, folder: Path) -> float:
    limit = math.inf
    for name in version.limits:
        limit = min(limit, _number_in(folder / name, math.inf))
    if limit == math.inf:
        return limit
    statistics = dict(re.findall(r"(\w+) (\d+)", _text_of(folder / "memory.stat")))
    # Version 1 also tells of limits on levels that a container cannot see.
    limit = min(limit, float(statistics.get("hierarchical_memory_limit", math.inf)))
    page_cache = sum(int(statistics.get(key, 0)) for key in version.page_cache)
    return limit - max(_number_in(folder / version.usage, 0) - page_cache, 0)


def _number_in(path: Path, default: float) -> float:
    text = _text_of(path).strip()  # "max" where there is no limit
    return int(text) if text.isdecimal() else default


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""


def _unescape(path: str) -> str:
    return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 8)), path)
