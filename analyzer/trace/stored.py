"""Says for which steps a rank has whole tensors, and what `--max-size` has dropped.

Tensor files are named after the step that the recorder predicted. Where that prediction was wrong,
their numbers are translated here into the steps that the user sees.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.shared_files import SharedFileMissing
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, tensor_files_in
from ranktrace._tracer.format.vocabulary import Kind, Note

_TRAINING_CALLS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


class StoredSteps(NamedTuple):
    """The steps for which a rank has, or had, more than fingerprints. Fields are keys of JSON."""

    snapshots: list[int]
    kept: list[int]
    black_boxes: list[int]
    dropped_snapshots: list[int]
    dropped_kept: list[int]
    dropped_detail: list[int]  # these have their calls and roll-up hashes only


def tensor_files_of(rank: Rank) -> list[TensorFile]:
    """Return the rank's files of whole tensors, as they are on disk now."""
    return tensor_files_in(run_folder.tensors_folder(rank.file.path))


def stored_steps(rank: Rank) -> StoredSteps:
    """Return the steps of the rank's snapshots, kept tensors and black boxes, dropped ones too."""
    predicted: dict[TensorFilePurpose, list[int]] = {purpose: [] for purpose in TensorFilePurpose}
    for tensor_file in tensor_files_of(rank):
        if not _lacks_shared_files(tensor_file):
            predicted[tensor_file.purpose].append(tensor_file.step)
    dropped = dropped_from(rank)
    corrections = _step_corrections(rank)

    def snapshots(numbers: Iterable[int]) -> list[int]:
        return sorted({corrections.of_snapshots.get(number, number) for number in numbers})

    def kept(numbers: Iterable[int]) -> list[int]:
        steps: set[int] = set()
        for number in numbers:
            steps |= corrections.steps_of(number)
        # Where a step's end was in doubt, part of its neighbour was kept too.
        return sorted(filter(rank.settings.covers, steps)) or sorted(steps)

    failures = predicted[TensorFilePurpose.BLACK_BOX]
    return StoredSteps(
        snapshots=snapshots(predicted[TensorFilePurpose.SNAPSHOT]),
        kept=kept(predicted[TensorFilePurpose.KEPT]),
        black_boxes=sorted({max(corrections.steps_of(number)) for number in failures}),
        dropped_snapshots=snapshots(dropped.get(TensorFilePurpose.SNAPSHOT, ())),
        dropped_kept=kept(dropped.get(TensorFilePurpose.KEPT, ())),
        dropped_detail=steps_without_detail(rank) if "detail" in dropped else [],
    )


def _lacks_shared_files(file: TensorFile) -> bool:
    """Return whether a snapshot is of no use, as when another rank was killed while it wrote."""
    if file.purpose != TensorFilePurpose.SNAPSHOT:
        return False
    try:
        file.shared_files()
    except Unreadable as error:  # another user's cannot be read, and is listed all the same
        return isinstance(error, SharedFileMissing)
    return False


@rank_summary
def steps_without_detail(rank: Rank) -> list[int]:
    """Return the steps in which the fingerprints of some reading were dropped."""
    if "detail" not in dropped_from(rank):
        return []
    numbers = []
    for step in rank.steps:
        for event in step.events:
            if not all(reading.has_detail for reading in event.readings):
                numbers.append(step.number)
                break
    return numbers


def dropped_from(rank: Rank) -> dict[str, list[int]]:
    """Return the note `dropped`: predicted steps by a tensor file's purpose, and `detail`."""
    return dict(run_folder.last_notes(rank.file)[Note.DROPPED] or {})


class _StepCorrections(NamedTuple):
    """The real steps, by the predicted step, for the predictions that were wrong."""

    of_calls: dict[int, set[int]]
    of_snapshots: dict[int, int]  # the first step that begins after the snapshot

    def steps_of(self, predicted: int) -> set[int]:
        return self.of_calls.get(predicted, {predicted})


@rank_summary
def _step_corrections(rank: Rank) -> _StepCorrections:
    of_calls: dict[int, set[int]] = {}
    for kind in _TRAINING_CALLS:
        for call in rank.of_kind(kind):
            of_calls.setdefault(call.predicted_step, set()).add(call.step)
    of_snapshots = {}
    for snapshot in rank.of_kind(Kind.SNAPSHOT):
        calls = rank.steps[snapshot.step].of_kind(*_TRAINING_CALLS)
        is_midway = any(call.seq < snapshot.seq for call in calls)
        of_snapshots[snapshot.predicted_step] = snapshot.step + 1 if is_midway else snapshot.step
    return _StepCorrections(
        {predicted: steps for predicted, steps in of_calls.items() if steps != {predicted}},
        {predicted: step for predicted, step in of_snapshots.items() if step != predicted},
    )
