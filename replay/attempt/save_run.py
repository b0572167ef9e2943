"""Saves an attempt as an ordinary run: the recording up to the snapshot, and then the replay."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.exactness import restore_event
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.permissions import OWNER, mode_for_traces
from ranktrace._tracer.format.maintenance.concatenate import EventRange, concatenate
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Note


def require_unused_folder(output: Path) -> None:
    """Raise TraceError unless `output` is missing or is an empty folder."""
    if not output.exists():
        return
    if not output.is_dir():
        raise TraceError(f"{output} is a file; choose another -o")
    if any(output.iterdir()):
        content = "an earlier run" if run_folder.is_run(output) else "other files"
        raise TraceError(f"{output} holds {content}; choose another -o")


def seq_offset(attempt: ReplayAttempt, rank_number: int) -> int:
    """Return what saving adds to the sequence numbers of a rank's replayed events."""
    rank = attempt.require_trace().ranks.get(rank_number)
    restore = restore_event(rank) if rank else None
    if restore is None:
        return 0
    return attempt.start.last_skipped_seq(rank_number) + 1 - restore.seq


def save_as_run(
    attempt: ReplayAttempt, output: Path, note: dict[str, Any] | None, *, with_tensors: bool = True
) -> None:
    """Write every rank's file into `output`. `note` becomes the run's replay note."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        for number, rank in attempt.require_trace().ranks.items():
            target = output / f"rank{number}.h5"
            _save_events(attempt, rank, target, note)
            if with_tensors:
                _save_tensors(attempt, rank, run_folder.tensors_folder(target))
    except OSError as error:
        raise TraceError(f"cannot write to {output}: {error.strerror}") from error


def save_first_steps(run: Run, last_step: int, output: Path) -> Run:
    """Return a copy of a run's events that ends with a step which all its ranks have finished."""
    output.mkdir()
    for number, rank in run.ranks.items():
        last = rank.steps[last_step].last
        assert last is not None
        events = EventRange(rank.file.tables, 0, last.last_seq + 1)
        concatenate([events], output / f"rank{number}.h5", {})
    return open_run(output)


def _save_events(
    attempt: ReplayAttempt, rank: Rank, target: Path, note: dict[str, Any] | None
) -> None:
    recording = attempt.plan.run
    tables = rank.file.tables
    stop = attempt.report_of(rank.number).events or tables.length("events")
    if restore := restore_event(rank):
        recorded_tables = recording.ranks[rank.number].file.tables
        skipped = EventRange(recorded_tables, 0, attempt.start.last_skipped_seq(rank.number) + 1)
        ranges = [skipped, EventRange(tables, restore.seq, stop)]
    else:
        ranges = [EventRange(tables, 0, stop)]

    notes = {Note.REPLAY: note, **_launch_note(attempt, rank)}
    mode = mode_for_traces([each.file.path for each in recording.ranks.values()], target.parent)
    concatenate(ranges, target, notes, mode)


def _save_tensors(attempt: ReplayAttempt, rank: Rank, folder: Path) -> None:
    if restore_event(rank):
        _copy_snapshot(attempt, rank.number, folder)
    for file in tensor_files_of(rank):
        if file.purpose != TensorFilePurpose.BLACK_BOX:
            file.copy_to(folder, seq_offset(attempt, rank.number))


def _copy_snapshot(attempt: ReplayAttempt, rank_number: int, folder: Path) -> None:
    """Copy the snapshot that the attempt started from, if it is one of the recording's."""
    folder.mkdir(exist_ok=True)
    snapshot = attempt.start.snapshots[rank_number].path
    if snapshot.is_relative_to(attempt.plan.run.path):
        (folder / snapshot.name).touch(OWNER)
        shutil.copyfile(snapshot, folder / snapshot.name)
        TensorFile(snapshot, TensorFilePurpose.SNAPSHOT, 0).copy_shared_files(folder.parent)


def _launch_note(attempt: ReplayAttempt, rank: Rank) -> dict[str, Any]:
    """Return a launch note which says that the replayed step was recorded at the level `op`."""
    if rank.launch is None or not attempt.watch.ops:
        return {}
    window: list[list[int | None]] = [[attempt.plan.step, attempt.plan.step + 1]]
    settings = replace(rank.settings, level="op", steps=window, match=[], keep=attempt.watch.keep)
    return {Note.LAUNCH: asdict(replace(rank.launch, settings=settings))}
