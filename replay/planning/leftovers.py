"""Finds what a run left behind, which a script that resumes by itself would otherwise pick up."""

import contextlib
import io
import os
import stat
import sys
import time
import tokenize
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import some_of
from ranktrace._replay.dating import birth_time
from ranktrace._replay.planning.file_usage import (
    Footprints,
    is_checkpoint,
    is_handwritten,
    series_of,
)

_MOST_ENTRIES, _MOST_IN_A_FOLDER, _DEEPEST, _MOST_SECONDS = 50_000, 5_000, 5, 3
_UNSEEN_SECONDS = 3  # between a killed rank's last heartbeat and its end
# A folder that holds one of these is a run, an environment or a repository's own.
_LEFT_ALONE = ("rank0.h5", "live", "pyvenv.cfg", "conda-meta", "site-packages", "HEAD")


class Hiding(NamedTuple):
    paths: Sequence[str]
    notes: Sequence[str]


@dataclass(frozen=True)
class Leftovers:
    paths: list[str]
    checkpoints: list[str]  # a part of them
    lost: list[str]  # names the files that the run began from and that are no longer the same

    def covers(self, path: str) -> bool:
        return not {path, *map(str, Path(path).parents)}.isdisjoint(self.paths)

    def notes_on_lost(self) -> list[str]:
        return [f"The recorded run began from {some_of(self.lost, 5)}."] if self.lost else []

    def hidings(self) -> Iterator[Hiding]:
        """Less and less, since a script may be unable to make again what it once downloaded."""
        yield Hiding(self.paths, [])
        opening = "With the files hidden that the run left behind, the script did not get to train"
        if self.checkpoints and self.checkpoints != self.paths:
            yield Hiding(self.checkpoints, [f"{opening}, so only checkpoints were hidden."])
        if self.paths:
            yield Hiding([], [f"{opening}, so it saw them as they are now."])


def period_of(run: Run) -> tuple[float, float]:
    """From when to when the attempt ran. For a replay's trace, the run that was replayed."""
    if period := run.launches[0].replayed_period:
        return period[0], period[1]
    ranks = run.ranks.values()
    began = min(launch.started for launch in run.launches)
    if run.attempt != run.attempts[0]:  # what earlier attempts wrote was there by then
        began = min(rank.process["started"] for rank in ranks)
    return began, max(rank.last_alive + (0 if rank.exit else _UNSEEN_SECONDS) for rank in ranks)


def find_leftovers(run: Run) -> Leftovers:
    prints = Footprints(run)
    search = _Search(prints, *period_of(run), os.path.realpath(run.path))
    found = search.leftovers()
    saved = _with_parents(prints.saved)
    checkpoints = [path for path in found if path in saved or is_checkpoint(Path(path).name)]
    lost = [
        f"{run.short_path(path)} ({'overwritten' if os.path.exists(path) else 'gone'})"
        for path in sorted(prints.first_inputs)
        if not os.path.exists(path)
        or (path in found and path in prints.saved | prints.resumed_from)
    ]
    return Leftovers(_outermost(found), _outermost(checkpoints), lost)


def recorded_sources(run: Run, files: Iterable[str]) -> dict[str, bytes]:
    contents = {}
    for file in files:
        with contextlib.suppress(SyntaxError, ValueError):
            text = (run.source(file) or {})["text"]
            encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
            contents[file] = text.encode(encoding)
    return contents


class _Search:
    def __init__(self, prints: Footprints, began: float, ended: float, run: str) -> None:
        self._prints, self._began, self._ended = prints, began, ended
        self._spared = {run, sys.prefix, *prints.sources, *prints.working_folders}
        self._closed = {run, sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev"}
        self._seen: set[str] = set()

    def leftovers(self) -> set[str]:
        prints = self._prints
        known = prints.saved | prints.resumed_from
        # A checkpoint may be a numbered folder, with the saved file in it.
        near = {str(each) for path in known for each in (path, *Path(path).parents[:2])}
        near -= _with_parents(prints.working_folders)
        roots = [(os.path.dirname(path), _DEEPEST - 1) for path in sorted(known)]
        roots += [(path, 1) for path in (*sorted(prints.named), *sorted(prints.working_folders))]
        self._walk(roots)
        entries = self._seen | near | prints.named
        made = {path for path in entries if self._was_made(path)}
        series = set(map(series_of, near | made)) - {None}
        self._walk([(os.path.dirname(path), _DEEPEST) for path in sorted(near)])
        later = {p for p in self._seen if series_of(p) in series and self._is_newer(p)}
        rewritten = {path for path in prints.saved if _modified(path) >= self._began}
        made |= rewritten
        return (made | later) - _with_parents(self._spared | (prints.inputs - made))

    def _walk(self, roots: list[tuple[str, int]]) -> None:
        """Breadth first, so that a large data set uses up the limits last."""
        queue, deadline = deque(roots), time.monotonic() + _MOST_SECONDS
        depths: dict[str, int] = {}
        while queue and len(self._seen) < _MOST_ENTRIES and time.monotonic() < deadline:
            folder, depth = queue.popleft()
            if folder in self._closed or depths.get(folder, sys.maxsize) <= depth:
                continue
            depths[folder] = depth
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                entries = [e for e in islice(listing, _MOST_IN_A_FOLDER) if e.name != "__pycache__"]
                is_working = folder in self._prints.working_folders
                if not is_working and any(entry.name in _LEFT_ALONE for entry in entries):
                    self._spared.add(folder)
                    continue
                names = [entry.name for entry in entries]
                if "__init__.py" in names or (names and all(map(is_handwritten, names))):
                    self._spared.add(folder)
                self._seen.update(entry.path for entry in entries)
                if depth < _DEEPEST:
                    queue += [
                        (e.path, depth + 1) for e in entries if e.is_dir(follow_symlinks=False)
                    ]

    def _was_made(self, path: str) -> bool:
        name, modified = os.path.basename(path), _modified(path)
        if modified < self._began or (is_handwritten(name) and not os.path.isdir(path)):
            return False
        born = birth_time(path)
        if born is not None and self._began <= born <= self._ended:
            return True
        # Overwritten, or of unknown birth. Any entry that comes or goes modifies a folder.
        may_be_new = not os.path.isdir(path) or (born is None and series_of(path) is not None)
        return may_be_new and is_checkpoint(name) and modified <= self._ended

    def _is_newer(self, path: str) -> bool:
        since = min(birth_time(path) or float("inf"), _modified(path))
        return since >= self._began and not is_handwritten(os.path.basename(path))


def _modified(path: str) -> float:
    """Never, for what is missing or is a device, a socket or a pipe."""
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return 0.0
    is_plain = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    return status.st_mtime if is_plain else 0.0


def _with_parents(paths: Iterable[str]) -> set[str]:
    return {str(each) for path in paths for each in (path, *Path(path).parents)}


def _outermost(paths: Iterable[str]) -> list[str]:
    given = set(paths)
    return sorted(path for path in given if given.isdisjoint(map(str, Path(path).parents)))
