"""Makes an ordinary run of an attempt: the recording up to the snapshot, and then the replay."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.attempt.runner import Attempt
from ranktrace._replay.verify import resumption
from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.permissions import OWNER, mode_for_traces
from ranktrace._tracer.format.maintenance.concatenate import EventRange, concatenate
from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Note


def require_free(output: Path) -> None:
    """Before the replay, which may take long."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        what = "holds an earlier run" if layout.is_run(output) else "holds other files"
        raise TraceError(f"{output} {what if output.is_dir() else 'is a file'}; choose another -o")


def shift_of(attempt: Attempt, number: int) -> int:
    """What is added to the sequence numbers of a rank's replayed events."""
    rank = attempt.require_trace().ranks.get(number)
    restore = rank and resumption(rank)
    return attempt.start.boundary(number) + 1 - restore.seq if restore else 0


def keep_run(attempt: Attempt, output: Path, note: dict[str, Any] | None) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        for number, rank in attempt.require_trace().ranks.items():
            _keep_rank(attempt, rank, output / f"rank{number}.h5", note)
    except OSError as error:
        raise TraceError(f"cannot write to {output}: {error.strerror}") from error


def _keep_rank(attempt: Attempt, rank: Rank, target: Path, note: dict[str, Any] | None) -> None:
    tables, restore = rank.file.tables, resumption(rank)
    stop = attempt.reports.get(rank.number, {}).get("events") or tables.length("events")
    stretches = [EventRange(tables, restore.seq if restore else 0, stop)]
    tensors = layout.tensors_folder(target)
    if restore:
        recorded = attempt.plan.run.ranks[rank.number].file.tables
        stretches.insert(0, EventRange(recorded, 0, attempt.start.boundary(rank.number) + 1))
        tensors.mkdir(exist_ok=True)
        snapshot = attempt.start.snapshots[rank.number].path
        if snapshot.is_relative_to(attempt.plan.run.path):
            (tensors / snapshot.name).touch(OWNER)
            shutil.copyfile(snapshot, tensors / snapshot.name)
    originals = [each.file.path for each in attempt.plan.run.ranks.values()]
    mode = mode_for_traces(originals, target.parent)
    concatenate(stretches, target, {Note.REPLAY: note, **_launch_note(attempt, rank)}, mode)
    for bundle in tensor_files_of(rank):
        if bundle.purpose != TensorFilePurpose.BLACK_BOX:
            bundle.copy_to(tensors, shift_of(attempt, rank.number))


def _launch_note(attempt: Attempt, rank: Rank) -> dict[str, Any]:
    """With the depth that the agent switched to."""
    if rank.launch is None or not attempt.watch.ops:
        return {}
    window: list[list[int | None]] = [[attempt.plan.step, attempt.plan.step + 1]]
    settings = replace(rank.settings, level="op", steps=window, match=[], keep=attempt.watch.keep)
    return {Note.LAUNCH: asdict(replace(rank.launch, settings=settings))}
