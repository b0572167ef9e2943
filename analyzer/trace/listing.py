"""The runs in a folder, each described without reading much of it."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind

# Events. A run with more is not divided into steps just to be listed.
_READ_AT_ONCE = 100_000


class ListedRun(NamedTuple):
    run: Path
    bytes: int
    started: float | None = None  # seconds since the epoch
    ranks: int | None = None
    steps: int | None = None
    status: str = "unreadable"
    command: list[str] | None = None
    estimated: bool = False  # `steps` and `status`, in a large run
    problem: str | None = None


def list_runs(folder: Path) -> list[ListedRun]:
    """The one that other commands take for the latest comes last."""
    try:
        paths = [folder] if layout.is_run(folder) else list(filter(layout.is_run, folder.iterdir()))
    except OSError as error:
        raise TraceError(f"cannot list {folder}: {error.strerror}") from error
    paths.sort(key=lambda path: (path.stat().st_mtime_ns, path.name))
    return [_listed(path) for path in paths]


def _size_of(path: Path) -> int:
    """On disk: a live segment has room that it has not used yet."""
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):  # a live run deletes files
                facts = os.lstat(os.path.join(folder, name))
                total += min(facts.st_size, 512 * facts.st_blocks or facts.st_size)
    return total


def _listed(path: Path) -> ListedRun:
    try:
        run = open_run(path)
        ranks = run.ranks.values()
        is_large = sum(rank.file.tables.length("events") for rank in ranks) > _READ_AT_ONCE
        is_replay = run.replay_note is not None
        return ListedRun(
            path,
            _size_of(path),
            min((launch.started for launch in run.launches), default=None),
            len(ranks),
            _updates(next(iter(ranks))) if is_large else run.step_count,
            "replay" if is_replay else str(_status_of_commands(run) if is_large else run.status),
            next((launch.command for launch in run.launches), None),
            is_large,
        )
    except TraceError as error:
        return ListedRun(path, _size_of(path), problem=str(error))


def _updates(rank: Rank) -> int:
    """As the recorder counted them."""
    count = rank.file.tables.length("events")
    return int(rank.file.tables.rows("events", max(count - 1, 0), count)["step"].max(initial=0))


def _status_of_commands(run: Run) -> RunStatus:
    if any(rank.is_running for rank in run.ranks.values()):
        return RunStatus.RUNNING
    if not run.ending_launches and all(r.file.has_event(Kind.EXIT) for r in run.ranks.values()):
        has_raised = any(rank.file.has_event(Kind.EXCEPTION) for rank in run.ranks.values())
        return RunStatus.CRASHED if has_raised else RunStatus.COMPLETE
    statuses = [launch.exit_status for launch in run.ending_launches]
    if statuses and all(status == 0 for status in statuses):
        return RunStatus.COMPLETE
    has_failed = any(status and 0 < status < 128 for status in statuses)
    was_stopped = any(launch.interrupted for launch in run.ending_launches)
    return RunStatus.CRASHED if has_failed and not was_stopped else RunStatus.KILLED
