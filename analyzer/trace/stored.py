"""What a rank's trace holds besides fingerprints, and what was dropped from it."""

from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, tensor_files_in
from ranktrace._tracer.format.vocabulary import Kind, Note

_COMPUTING = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


class StoredSteps(NamedTuple):
    """All by step."""

    snapshots: list[int]
    kept: list[int]
    black_boxes: list[int]
    dropped_snapshots: list[int]
    dropped_kept: list[int]
    dropped_detail: list[int]  # these have their calls and roll-up hashes only


def tensor_files_of(rank: Rank) -> list[TensorFile]:
    return tensor_files_in(run_folder.tensors_folder(rank.file.path))


def stored_steps(rank: Rank) -> StoredSteps:
    bundles, dropped = tensor_files_of(rank), dropped_from(rank)

    numbers = _true_numbers(rank)

    def counts(purpose: TensorFilePurpose) -> list[int]:
        return [bundle.step for bundle in bundles if bundle.purpose == purpose]

    def snapshots(counts: Iterable[int]) -> list[int]:
        return sorted({numbers.of_snapshots.get(count, count) for count in counts})

    def kept(counts: Iterable[int]) -> list[int]:
        """Where a step's end was in doubt, part of its neighbour was kept too."""
        steps = sorted({step for count in counts for step in numbers.steps_of(count)})
        return [step for step in steps if rank.settings.covers(step)] or steps

    return StoredSteps(
        snapshots=snapshots(counts(TensorFilePurpose.SNAPSHOT)),
        kept=kept(counts(TensorFilePurpose.KEPT)),
        black_boxes=sorted(
            {max(numbers.steps_of(count)) for count in counts(TensorFilePurpose.BLACK_BOX)}
        ),
        dropped_snapshots=snapshots(dropped.get(TensorFilePurpose.SNAPSHOT, ())),
        dropped_kept=kept(dropped.get(TensorFilePurpose.KEPT, ())),
        dropped_detail=steps_without_detail(rank) if "detail" in dropped else [],
    )


class _TrueNumbers(NamedTuple):
    """By the count that the recorder predicted, for the counts where that was wrong."""

    of_calls: dict[int, set[int]]
    of_snapshots: dict[int, int]  # the first step that begins after it

    def steps_of(self, count: int) -> set[int]:
        return self.of_calls.get(count, {count})


@rank_summary
def _true_numbers(rank: Rank) -> _TrueNumbers:
    steps: dict[int, set[int]] = {}
    for kind in _COMPUTING:
        for call in rank.of_kind(kind):
            steps.setdefault(call.predicted_step, set()).add(call.step)
    snapshots = {}
    for event in rank.of_kind(Kind.SNAPSHOT):
        calls = rank.steps[event.step].of_kind(*_COMPUTING)
        is_midway = any(call.seq < event.seq for call in calls)
        snapshots[event.predicted_step] = event.step + is_midway
    return _TrueNumbers(
        {count: found for count, found in steps.items() if found != {count}},
        {count: step for count, step in snapshots.items() if step != count},
    )


@rank_summary
def steps_without_detail(rank: Rank) -> list[int]:
    return [
        step.number
        for step in (rank.steps if "detail" in dropped_from(rank) else ())
        if not all(reading.has_detail for event in step.events for reading in event.readings)
    ]


def dropped_from(rank: Rank) -> dict[str, list[int]]:
    return dict(run_folder.last_notes(rank.file)[Note.DROPPED] or {})
