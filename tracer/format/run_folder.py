"""The layout of a run's folder, and which process gets which file.

RUN/rank0.h5                        a finished rank
RUN/rank0.attempt1.h5               the same rank again; analyzer/trace/attempts.py says with whom
RUN/rank0.tensors/                  its whole tensors: kept ones, snapshots, the black box
RUN/helper-HOST-PID.h5              a process that used torch but joined no process group
RUN/live/LAUNCH/launch.json         a `trace record` command that has not finished
RUN/live/LAUNCH/HOST-PID/000000.h5  the segments of one of its processes, beside `tensors/`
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
FIRST_SEGMENT = "000000.h5"
HEARTBEAT_FILE = "heartbeat"  # a live process touches it
STOPPED_PREFIX = "stopped-"  # an empty file, named after why a live process no longer records
DROPPED_FILE = "dropped.jsonl"  # what was dropped from a live process's folder
_FINISHED = re.compile(r"rank(?P<rank>[0-9]{1,7})(\.attempt(?P<attempt>[0-9]+))?\.h5|helper-.+\.h5")


@dataclass(frozen=True)
class ProcessPlace:
    """Where a process belongs in its run."""

    path: Path  # a finished file or a folder of segments
    rank: int | None  # None for a helper
    attempt: int = 0

    @property
    def finished_name(self) -> str:
        if self.rank is None:
            return f"helper-{self.path.name}.h5"
        return f"rank{self.rank}{f'.attempt{self.attempt}' if self.attempt else ''}.h5"


def finished_files(run: Path) -> list[Path]:
    return [path for path in sorted_glob(run, "*.h5") if _FINISHED.fullmatch(path.name)]


def launch_folders(run: Path) -> list[Path]:
    return [path.parent for path in sorted_glob(run, f"{LIVE}/*/{LAUNCH_FILE}") if is_plain(path)]


def segment_folders(run: Path) -> list[Path]:
    return [path.parent for path in sorted_glob(run, f"{LIVE}/*/*/{FIRST_SEGMENT}")]


def holds_segments(process: Path) -> bool:
    """No longer once it is compacted, when the first of them goes first."""
    return os.path.exists(process / FIRST_SEGMENT)


def is_running(process: Path) -> bool:
    """Of a folder of segments. A rank may outlive its `trace record`."""
    if not all(map(is_plain, (process.parent.parent, process.parent, process))):
        return False
    launch = Launch.load(process.parent) if is_plain(process.parent / LAUNCH_FILE) else None
    return is_locked(process) or (launch is not None and launch.is_running(process.parent))


def is_run(folder: Path) -> bool:
    # In this order, since a finished file appears before its segments go.
    return bool(launch_folders(folder) or segment_folders(folder) or finished_files(folder))


def launch_of(file: TraceFile) -> Launch | None:
    """A live process's own copy is from its start, so the command's file comes first."""
    is_live = file.path.is_dir() and is_plain(file.path.parent / LAUNCH_FILE)
    current = Launch.load(file.path.parent) if is_live else None
    note = file.note(Note.LAUNCH)
    current = current and current.redacted(file.secrets)
    return current or (Launch.from_note(note) if note else None)


def tensors_folder(path: Path) -> Path:
    """Of a finished file or a folder of segments."""
    return path / TENSORS if path.is_dir() else path.with_suffix(f".{TENSORS}")


def last_notes(file: TraceFile) -> dict[str, Any]:
    """What lies beside a live process's segments, and becomes notes when they are compacted."""
    if not file.path.is_dir():
        if file.tables.was_compacted:  # its own rows end before these notes
            file = TraceFile(file.path)
        return {key: file.note(key) for key in (Note.ALIVE, Note.DROPPED, Note.STOPPED)}
    notes: dict[str, Any] = {Note.ALIVE: None, Note.DROPPED: {}, Note.STOPPED: None}
    for path in sorted_glob(file.path, f"{STOPPED_PREFIX}*"):
        notes[Note.STOPPED] = unquote(path.name.removeprefix(STOPPED_PREFIX))
    with contextlib.suppress(OSError):
        notes[Note.ALIVE] = (file.path / HEARTBEAT_FILE).stat().st_mtime
    with contextlib.suppress(Unreadable, OSError, ValueError, TypeError):
        require_plain(file.path / DROPPED_FILE)
        for what, which in map(json.loads, (file.path / DROPPED_FILE).read_text().splitlines()):
            notes[Note.DROPPED].setdefault(what, []).append(which)
    return notes


def finished_place(path: Path) -> ProcessPlace | None:
    if not (match := _FINISHED.fullmatch(path.name)):
        return None
    rank = None if match["rank"] is None else int(match["rank"])
    return ProcessPlace(path, rank, int(match["attempt"] or 0))


def places(run: Path, live: Iterable[TraceFile]) -> list[ProcessPlace]:
    """Place the run's finished files, then the given live processes in the order they started."""
    placed = [place for path in finished_files(run) if (place := finished_place(path))]
    started = [file for file in live if file.note(Note.PROCESS) and file.note(Note.RANK)]
    grouped: dict[Path, list[dict[str, Any]]] = {}  # by launch
    for file in started:
        if file.note(Note.RANK)["from_process_group"]:
            grouped.setdefault(file.path.parent, []).append(file.note(Note.RANK))
    for file in sorted(started, key=lambda file: file.note(Note.PROCESS)["started"]):
        identity = file.note(Note.RANK)
        if _is_helper(file, grouped.get(file.path.parent, [])):
            helper = ProcessPlace(file.path, None)
            if not (run / helper.finished_name).exists():
                placed.append(helper)
            continue
        earlier = [place for place in placed if place.rank == identity["rank"]]
        if not any(_is_finished_copy(place.path, file) for place in earlier):
            attempt = max([identity["restarts"], *(place.attempt + 1 for place in earlier)])
            placed.append(ProcessPlace(file.path, identity["rank"], attempt))
    return placed


@contextlib.contextmanager
def free_name(run: Path, place: ProcessPlace) -> Iterator[Path]:
    """Where to put a finished process. Nobody else is given that path meanwhile.

    In an elastic job two nodes can each have had a rank 0, and they finish at the same time.
    """
    while place.rank is not None:
        target, claim = run / place.finished_name, run / LIVE / f"{place.finished_name}.claim"
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            try:
                if not os.path.lexists(target):
                    yield target
                    return
            finally:
                claim.unlink(missing_ok=True)
        place = replace(place, attempt=place.attempt + 1)
    yield run / place.finished_name


def _is_helper(file: TraceFile, grouped: list[dict[str, Any]]) -> bool:
    """`grouped` describes the processes of its launch that joined a process group."""
    identity = file.note(Note.RANK)
    if identity["from_process_group"] or not grouped:
        return False
    alike = [each for each in grouped if each["world_size"] == identity["world_size"]]
    if not alike:
        # An elastic job may start with one rank, which needs no group.
        environment = file.note(Note.PROCESS).get("environment", {})
        return identity["world_size"] > 1 or "TORCHELASTIC_RUN_ID" not in environment
    if identity["world_size"] == 1:
        return True
    # A helper inherits its variables from a rank. Without one, it is a rank that never joined.
    place = (identity["rank"], identity["restarts"])
    return any((each["rank"], each["restarts"]) == place for each in alike)


def _is_finished_copy(path: Path, live: TraceFile) -> bool:
    """True between writing a finished file and deleting its segments, or after a kill there."""
    try:
        return path.is_file() and TraceFile(path).note(Note.PROCESS) == live.note(Note.PROCESS)
    except Unreadable:
        return False
