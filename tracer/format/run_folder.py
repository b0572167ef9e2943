"""The layout of a run's folder, and which process gets which file in it.

RUN/rank0.h5                        a finished rank
RUN/rank0.attempt1.h5               the same rank again, as after a restart
RUN/rank0.tensors/                  its whole tensors: kept ones, snapshots, the black box
RUN/shared/                         the large tensors of all snapshots: see `shared_files`
RUN/helper-HOST-PID.h5              a process that used torch but joined no process group
RUN/live/LAUNCH/launch.json         a `trace record` command that has not finished
RUN/live/LAUNCH/HOST-PID/000000.h5  the segments of one of its processes, beside `tensors/`

A live process writes segments into a folder of its own. Only when those are compacted into one
finished file does it get the name of a rank.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.locks import is_locked
from ranktrace._tracer.format.filesystem.trust import is_plain, require_plain
from ranktrace._tracer.format.launch import LAUNCH_FILE, Launch
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.vocabulary import Note

RUNS = Path("traces")  # where runs go unless the user names a folder
LIVE = "live"
TENSORS = "tensors"
SHARED = "shared"
FIRST_SEGMENT = "000000.h5"
HEARTBEAT_FILE = "heartbeat"  # a live process touches it
STOPPED_PREFIX = "stopped-"  # an empty file, named after why a live process no longer records
DROPPED_FILE = "dropped.jsonl"  # what was dropped from a live process's folder
_FINISHED = re.compile(r"rank(?P<rank>[0-9]{1,7})(\.attempt(?P<attempt>[0-9]+))?\.h5|helper-.+\.h5")


# What a folder holds


def finished_files(run: Path) -> list[Path]:
    """Return the files of the ranks and helpers that have been compacted."""
    return [path for path in sorted_glob(run, "*.h5") if _FINISHED.fullmatch(path.name)]


def launch_folders(run: Path) -> list[Path]:
    """Return the folders of the `trace record` commands that have not finished."""
    return [path.parent for path in sorted_glob(run, f"{LIVE}/*/{LAUNCH_FILE}") if is_plain(path)]


def segment_folders(run: Path) -> list[Path]:
    """Return the folders of the processes that have not been compacted."""
    return [path.parent for path in sorted_glob(run, f"{LIVE}/*/*/{FIRST_SEGMENT}")]


def is_run(folder: Path) -> bool:
    """Return whether a folder holds a run, finished or not."""
    # In this order, since a finished file appears before its segments go.
    return bool(launch_folders(folder) or segment_folders(folder) or finished_files(folder))


# One process


def holds_segments(process: Path) -> bool:
    """Return False once a process is compacted. Its first segment is the first to be deleted."""
    return os.path.exists(process / FIRST_SEGMENT)


def is_running(process: Path) -> bool:
    """Return whether the process of a folder of segments, or else its launch, still runs.

    Both count, since a rank may outlive its `trace record`.
    """
    launch_folder = process.parent
    if not all(map(is_plain, (launch_folder.parent, launch_folder, process))):
        return False
    launch = _launch_in(launch_folder)
    return is_locked(process) or (launch is not None and launch.is_running(launch_folder))


def launch_of(file: TraceFile) -> Launch | None:
    """Return the launch that started a process."""
    # A live process's note is from its start, so the command's own file is more recent.
    if file.path.is_dir() and (current := _launch_in(file.path.parent)):
        return current
    note = file.note(Note.LAUNCH)
    return Launch.from_note(note) if note else None


def tensors_folder(path: Path) -> Path:
    """Return where the whole tensors of a finished file or of a folder of segments lie."""
    return path / TENSORS if path.is_dir() else path.with_suffix(f".{TENSORS}")


def last_notes(file: TraceFile) -> dict[str, Any]:
    """Return a process's notes `alive`, `dropped` and `stopped`, whether it is live or finished.

    For a live process these are small files beside its segments. Compaction makes notes of them.
    """
    if file.path.is_dir():
        return {
            Note.ALIVE: _last_heartbeat(file.path),
            Note.DROPPED: _dropped_so_far(file.path),
            Note.STOPPED: _why_stopped(file.path),
        }
    if file.tables.was_compacted:  # the rows that it was opened with end before these notes
        file = TraceFile(file.path)
    return {key: file.note(key) for key in (Note.ALIVE, Note.DROPPED, Note.STOPPED)}


def _launch_in(folder: Path) -> Launch | None:
    return Launch.load(folder) if is_plain(folder / LAUNCH_FILE) else None


def _last_heartbeat(process: Path) -> float | None:
    try:
        return (process / HEARTBEAT_FILE).stat().st_mtime
    except OSError:
        return None


def _dropped_so_far(process: Path) -> dict[str, list[Any]]:
    dropped: dict[str, list[Any]] = {}
    with contextlib.suppress(Unreadable, OSError, ValueError, TypeError):
        require_plain(process / DROPPED_FILE)
        for line in (process / DROPPED_FILE).read_text().splitlines():
            what, which = json.loads(line)
            dropped.setdefault(what, []).append(which)
    return dropped


def _why_stopped(process: Path) -> str | None:
    marks = sorted_glob(process, f"{STOPPED_PREFIX}*")
    return unquote(marks[-1].name.removeprefix(STOPPED_PREFIX)) if marks else None


# Which process gets which name


@dataclass(frozen=True)
class ProcessPlace:
    """Where a process belongs in its run."""

    path: Path  # a finished file or a folder of segments
    rank: int | None  # None for a helper
    attempt: int = 0  # only keeps names apart; the analyzer works out who trained with whom

    @property
    def finished_name(self) -> str:
        """The name of the file that its segments are compacted into."""
        if self.rank is None:
            return f"helper-{self.path.name}.h5"
        if self.attempt:
            return f"rank{self.rank}.attempt{self.attempt}.h5"
        return f"rank{self.rank}.h5"


def finished_place(path: Path) -> ProcessPlace | None:
    """Return the place that a file's name gives, or None if it is not a finished file's name."""
    match = _FINISHED.fullmatch(path.name)
    if not match:
        return None
    rank = None if match["rank"] is None else int(match["rank"])
    return ProcessPlace(path, rank, int(match["attempt"] or 0))


def places(run: Path, live: Iterable[TraceFile]) -> list[ProcessPlace]:
    """Place the run's finished files, then the given live processes in the order they started."""
    placed = list(filter(None, map(finished_place, finished_files(run))))
    started = [file for file in live if file.note(Note.PROCESS) and file.note(Note.RANK)]
    group_members: dict[Path, list[dict[str, Any]]] = {}  # their `rank` notes, by launch folder
    for file in started:
        if file.note(Note.RANK)["from_process_group"]:
            group_members.setdefault(file.path.parent, []).append(file.note(Note.RANK))

    for file in sorted(started, key=lambda file: file.note(Note.PROCESS)["started"]):
        if _is_helper(file, group_members.get(file.path.parent, [])):
            helper = ProcessPlace(file.path, None)
            if not (run / helper.finished_name).exists():
                placed.append(helper)
            continue
        identity = file.note(Note.RANK)
        earlier = [place for place in placed if place.rank == identity["rank"]]
        if not any(_is_finished_copy(place.path, file) for place in earlier):
            attempt = max([identity["restarts"], *(place.attempt + 1 for place in earlier)])
            placed.append(ProcessPlace(file.path, identity["rank"], attempt))
    return placed


@contextlib.contextmanager
def free_name(run: Path, place: ProcessPlace) -> Iterator[Path]:
    """Give the path for a process's finished file. Nobody else is given that path meanwhile.

    In an elastic job two nodes can each have had a rank 0, and they finish at the same time.
    """
    if place.rank is None:  # a helper's name is its own
        yield run / place.finished_name
        return
    while True:
        target = run / place.finished_name
        claim = run / LIVE / f"{place.finished_name}.claim"
        if _create_new(claim):
            try:
                if not os.path.lexists(target):
                    yield target
                    return
            finally:
                claim.unlink(missing_ok=True)
        place = replace(place, attempt=place.attempt + 1)


def _create_new(path: Path) -> bool:
    """Create an empty file, and return False if it exists already."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _is_helper(file: TraceFile, group_members: list[dict[str, Any]]) -> bool:
    """Return whether a process is no rank, but only ran beside the ranks of its launch.

    `group_members` are the `rank` notes of the launch's processes that joined a process group.
    """
    identity = file.note(Note.RANK)
    if identity["from_process_group"] or not group_members:
        return False
    peers = [member for member in group_members if member["world_size"] == identity["world_size"]]
    if not peers:
        # An elastic job may start with one rank, which needs no group.
        environment = file.note(Note.PROCESS).get("environment", {})
        return identity["world_size"] > 1 or "TORCHELASTIC_RUN_ID" not in environment
    if identity["world_size"] == 1:
        return True
    # A helper inherits its variables from a rank. Without one, it is a rank that never joined.
    own_place = (identity["rank"], identity["restarts"])
    return any((peer["rank"], peer["restarts"]) == own_place for peer in peers)


def _is_finished_copy(path: Path, live: TraceFile) -> bool:
    """Return whether `path` is the finished file of the live process.

    Both exist between writing a finished file and deleting its segments, or after a kill there.
    """
    try:
        return path.is_file() and TraceFile(path).note(Note.PROCESS) == live.note(Note.PROCESS)
    except Unreadable:
        return False
