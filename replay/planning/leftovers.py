"""Finds the files that a run left behind, so that the sandbox can hide them from its replay.

A script that resumes by itself would otherwise pick up the run's own last checkpoint. The trace
knows only of `torch.save` and `torch.load`, so the folders around those paths are searched for
whatever else came into being while the job ran.
"""

import contextlib
import math
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import some_of
from ranktrace._replay.planning.file_usage import (
    FileUsage,
    birth_time,
    is_checkpoint_name,
    is_handwritten_name,
    numbered_series,
)
from ranktrace._replay.sandbox import compiler_caches

# Limits of the search, which may come upon a large dataset.
_MAX_ENTRIES = 50_000
_MAX_ENTRIES_PER_FOLDER = 5_000
_MAX_DEPTH = 5
_MAX_SECONDS = 3
# A killed rank may have run for this long after its last heartbeat.
_SECONDS_AFTER_HEARTBEAT = 3
# A folder that holds one of these is a run, an environment or a repository's own, and stays.
_SIGNS_OF_A_FOREIGN_FOLDER = (
    "rank0.h5",
    "live",
    "pyvenv.cfg",
    "conda-meta",
    "site-packages",
    "HEAD",
)


class HiddenFiles(NamedTuple):
    """What the sandbox hides in one attempt, and the notes that the result then gets."""

    paths: Sequence[str] = ()
    notes: Sequence[str] = ()


class RunPeriod(NamedTuple):
    """When a job ran, in seconds since the epoch."""

    began: float
    ended: float


@dataclass(frozen=True)
class Leftovers:
    """The files and folders that a run, or a later run of the same script, has written."""

    paths: list[str]
    checkpoints: list[str]  # those among them that a script might resume from
    lost: list[str]  # describes the files that the run began from, if they are no longer the same
    caches: Sequence[str] = ()  # the compilers' folders, which the run wrote to and which stay

    def covers(self, path: str) -> bool:
        """Whether a path is one that the run itself has written, or lies in one."""
        return not _with_parents([path]).isdisjoint([*self.paths, *self.caches])

    def notes_on_lost(self) -> list[str]:
        """Return the note for a result on the run's lost inputs, if there are any."""
        return [f"The recorded run began from {some_of(self.lost, 5)}."] if self.lost else []

    def hiding_choices(self) -> list[HiddenFiles]:
        """Return ever less to hide. A script may be unable to make again what it downloaded."""
        choices = [HiddenFiles(self.paths)]
        reason = "With the files hidden that the run left behind, the script did not get to train"
        if self.checkpoints and self.checkpoints != self.paths:
            note = f"{reason}, so only checkpoints were hidden."
            choices.append(HiddenFiles(self.checkpoints, [note]))
        if self.paths:
            choices.append(HiddenFiles([], [f"{reason}, so it saw them as they are now."]))
        return choices


def run_period(run: Run) -> RunPeriod:
    """Return when a run's attempt ran. For a replay's trace, it is when the original did."""
    if period := run.launches[0].replayed_period:
        return RunPeriod(period[0], period[1])
    ranks = run.ranks.values()
    if run.attempt == run.attempts[0]:
        began = min(launch.started for launch in run.launches)
    else:  # what earlier attempts wrote was there by then
        began = min(rank.process["started"] for rank in ranks)
    return RunPeriod(began, max(map(_end_time, ranks)))


def find_leftovers(run: Run) -> Leftovers:
    """Search this machine's files for what a run has left behind."""
    usage = FileUsage(run)
    caches = _compiler_caches(run)
    found = _LeftoverSearch(usage, run_period(run), [os.path.realpath(run.path), *caches]).find()
    saved = _with_parents(usage.saved)
    checkpoints = [path for path in found if path in saved or is_checkpoint_name(Path(path).name)]
    lost = []
    for path in sorted(usage.initial_inputs):
        if not os.path.exists(path):
            lost.append(f"{run.short_path(path)} (gone)")
        elif path in found and path in usage.checkpoints:
            lost.append(f"{run.short_path(path)} (overwritten)")
    return Leftovers(_outermost(found), _outermost(checkpoints), lost, caches)


def _compiler_caches(run: Run) -> list[str]:
    """Without these a replay would tune its kernels again, and might choose others."""
    folders = set()
    for rank in run.ranks.values():
        environment = {**os.environ, **rank.process.get("environment", {})}
        folders.update(compiler_caches.folders(environment, rank.process.get("cwd", "/")))
    return sorted(filter(os.path.isdir, folders))


class _LeftoverSearch:
    def __init__(self, usage: FileUsage, period: RunPeriod, kept: list[str]) -> None:
        """The `kept` folders are neither searched nor hidden."""
        self._usage = usage
        self._period = period
        self._never_hidden = {*kept, sys.prefix, *usage.sources, *usage.working_folders}
        self._never_entered = {*kept, sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev"}
        self._seen: set[str] = set()

    def find(self) -> set[str]:
        usage = self._usage
        # A checkpoint may be a numbered folder, with the saved file one or two levels down.
        near_checkpoints = set(usage.checkpoints)
        for path in usage.checkpoints:
            near_checkpoints.update(map(str, Path(path).parents[:2]))
        near_checkpoints -= _with_parents(usage.working_folders)

        roots = [(os.path.dirname(path), _MAX_DEPTH - 1) for path in sorted(usage.checkpoints)]
        roots += [(path, 1) for path in sorted(usage.named) + sorted(usage.working_folders)]
        self._walk(roots)
        candidates = self._seen | near_checkpoints | usage.named
        written = {path for path in candidates if self._was_made_by_job(path)}

        # A later run may have gone on with step_300.pt, where this one wrote step_200.pt.
        series = {numbered_series(path) for path in near_checkpoints | written} - {None}
        self._walk([(os.path.dirname(path), _MAX_DEPTH) for path in sorted(near_checkpoints)])
        in_series = [path for path in self._seen if numbered_series(path) in series]
        successors = {path for path in in_series if self._is_newer_than_start(path)}

        written |= {path for path in usage.saved if _modified_time(path) >= self._period.began}
        needed = self._never_hidden | (usage.inputs - written)
        return (written | successors) - _with_parents(needed)

    def _walk(self, roots: list[tuple[str, int]]) -> None:
        """List folders, each given with the depth that it counts as.

        The walk is breadth first, so that a large dataset uses up the limits last.
        """
        queue = deque(roots)
        deadline = time.monotonic() + _MAX_SECONDS
        listed_at_depth: dict[str, int] = {}
        while queue and len(self._seen) < _MAX_ENTRIES and time.monotonic() < deadline:
            folder, depth = queue.popleft()
            if folder in self._never_entered or listed_at_depth.get(folder, math.inf) <= depth:
                continue
            listed_at_depth[folder] = depth
            with contextlib.suppress(OSError):
                entries = self._list(folder)
                if depth < _MAX_DEPTH:
                    subfolders = [e.path for e in entries if e.is_dir(follow_symlinks=False)]
                    queue += [(path, depth + 1) for path in subfolders]

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        """Note a folder's entries, and return them unless the folder is not the job's."""
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MAX_ENTRIES_PER_FOLDER))
        entries = [each for each in entries if each.name != "__pycache__"]
        names = [each.name for each in entries]
        is_foreign = any(name in _SIGNS_OF_A_FOREIGN_FOLDER for name in names)
        if is_foreign and folder not in self._usage.working_folders:
            self._never_hidden.add(folder)
            return []
        if "__init__.py" in names or (names and all(map(is_handwritten_name, names))):
            self._never_hidden.add(folder)
        self._seen.update(each.path for each in entries)
        return entries

    def _was_made_by_job(self, path: str) -> bool:
        began, ended = self._period
        name = os.path.basename(path)
        modified = _modified_time(path)
        if modified < began:
            return False
        is_folder = os.path.isdir(path)
        if is_handwritten_name(name) and not is_folder:
            return False
        born = birth_time(path)
        if born is not None and began <= born <= ended:
            return True
        # It was overwritten, or its birth time is unknown. A folder's modification time says
        # little, since any entry that comes or goes sets it.
        may_be_new = not is_folder or (born is None and numbered_series(path) is not None)
        return may_be_new and is_checkpoint_name(name) and modified <= ended

    def _is_newer_than_start(self, path: str) -> bool:
        oldest_time = min(birth_time(path) or math.inf, _modified_time(path))
        return oldest_time >= self._period.began and not is_handwritten_name(os.path.basename(path))


def _end_time(rank: Rank) -> float:
    return rank.last_alive if rank.exit else rank.last_alive + _SECONDS_AFTER_HEARTBEAT


def _modified_time(path: str) -> float:
    """Return 0 for a path that is missing, or is a device, a socket or a pipe."""
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return 0.0
    is_plain = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    return status.st_mtime if is_plain else 0.0


def _with_parents(paths: Iterable[str]) -> set[str]:
    result = set()
    for path in paths:
        result |= {path, *map(str, Path(path).parents)}
    return result


def _outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie in none of the others, sorted."""
    given = set(paths)
    return sorted(path for path in given if given.isdisjoint(map(str, Path(path).parents)))
