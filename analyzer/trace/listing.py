"""Describes the runs in a folder for `trace list`, without reading much of each."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.opening import open_run, recency
from ranktrace._analyzer.trace.run import Run, RunStatus, is_error_status
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind

# A run with more events than this is not divided into steps just to be listed.
_READ_AT_ONCE = 100_000
_BLOCK_BYTES = 512  # the unit of `st_blocks`


class ListedRun(NamedTuple):
    """One line of `trace list`. The names of the fields are keys of its JSON."""

    run: Path
    bytes: int
    started: float | None = None  # seconds since the epoch
    ranks: int | None = None
    steps: int | None = None
    status: str = "unreadable"
    command: list[str] | None = None
    estimated: bool = False  # `steps` and `status`, in a large run
    problem: str | None = None  # why it is unreadable


def list_runs(folder: Path) -> list[ListedRun]:
    """Describe a run, or the runs in a folder. What other commands take for the latest is last."""
    try:
        if run_folder.is_run(folder):
            paths = [folder]
        else:
            paths = [path for path in folder.iterdir() if run_folder.is_run(path)]
    except OSError as error:
        raise TraceError(f"cannot list {folder}: {error.strerror}") from error
    return [_describe_or_explain(path) for path in sorted(paths, key=recency)]


def _describe_or_explain(path: Path) -> ListedRun:
    try:
        return _describe(open_run(path))
    except TraceError as error:
        return ListedRun(path, _size_on_disk(path), problem=str(error))


def _describe(run: Run) -> ListedRun:
    ranks = list(run.ranks.values())
    is_large = sum(rank.file.tables.length("events") for rank in ranks) > _READ_AT_ONCE
    if run.replay_note is not None:
        status = "replay"
    elif is_large:
        status = str(_estimated_status(run))
    else:
        status = str(run.status)
    launches = run.launches
    return ListedRun(
        run.path,
        _size_on_disk(run.path),
        started=min((launch.started for launch in launches), default=None),
        ranks=len(ranks),
        steps=ranks[0].file.last_predicted_step if is_large else run.step_count,
        status=status,
        command=launches[0].command if launches else None,
        estimated=is_large,
    )


def _size_on_disk(path: Path) -> int:
    """Count allocated blocks, since a live segment has room that it has not used yet."""
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):  # a live run deletes files
                status = os.lstat(os.path.join(folder, name))
                allocated = _BLOCK_BYTES * status.st_blocks or status.st_size
                total += min(status.st_size, allocated)
    return total


def _estimated_status(run: Run) -> RunStatus:
    """Judge by the commands' exit statuses, or without any by which kinds of event occur."""
    ranks = run.ranks.values()
    if any(rank.is_running for rank in ranks):
        return RunStatus.RUNNING
    launches = run.ending_launches
    if not launches and all(rank.file.has_event(Kind.EXIT) for rank in ranks):
        has_raised = any(rank.file.has_event(Kind.EXCEPTION) for rank in ranks)
        return RunStatus.CRASHED if has_raised else RunStatus.COMPLETE
    if launches and all(launch.exit_status == 0 for launch in launches):
        return RunStatus.COMPLETE
    has_failed = any(is_error_status(launch.exit_status) for launch in launches)
    was_stopped = any(launch.interrupted for launch in launches)
    return RunStatus.CRASHED if has_failed and not was_stopped else RunStatus.KILLED
