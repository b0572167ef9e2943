"""What a rank's trace holds besides fingerprints, and what was dropped from it."""

from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.remembering import summarised
from ranktrace._tracer.format import folder
from ranktrace._tracer.format.bundle import Bundle, Purpose, bundles_in
from ranktrace._tracer.format.vocabulary import Kind, Note

_COMPUTING = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


class Stored(NamedTuple):
    """All by step."""

    snapshots: list[int]
    kept: list[int]
    black_boxes: list[int]
    dropped_snapshots: list[int]
    dropped_kept: list[int]
    dropped_detail: list[int]  # these have their calls and roll-up hashes only


def bundles_of(rank: Rank) -> list[Bundle]:
    return bundles_in(folder.tensors_folder(rank.file.path))


def stored(rank: Rank) -> Stored:
    bundles, dropped = bundles_of(rank), dropped_from(rank)

    numbers = _true_numbers(rank)

    def counts(purpose: Purpose) -> list[int]:
        return [bundle.step for bundle in bundles if bundle.purpose == purpose]

    def snapshots(counts: Iterable[int]) -> list[int]:
        return sorted({numbers.of_snapshots.get(count, count) for count in counts})

    def kept(counts: Iterable[int]) -> list[int]:
        """Where a step's end was in doubt, part of its neighbour was kept too."""
        steps = sorted({step for count in counts for step in numbers.steps_of(count)})
        return [step for step in steps if rank.settings.covers(step)] or steps

    return Stored(
        snapshots=snapshots(counts(Purpose.SNAPSHOT)),
        kept=kept(counts(Purpose.KEPT)),
        black_boxes=sorted({max(numbers.steps_of(count)) for count in counts(Purpose.BLACK_BOX)}),
        dropped_snapshots=snapshots(dropped.get(Purpose.SNAPSHOT, ())),
        dropped_kept=kept(dropped.get(Purpose.KEPT, ())),
        dropped_detail=thinned_steps(rank) if "detail" in dropped else [],
    )


class _TrueNumbers(NamedTuple):
    """By the count that the recorder predicted, for the counts where that was wrong."""

    of_calls: dict[int, set[int]]
    of_snapshots: dict[int, int]  # the first step that begins after it

    def steps_of(self, count: int) -> set[int]:
        return self.of_calls.get(count, {count})


@summarised
def _true_numbers(rank: Rank) -> _TrueNumbers:
    steps: dict[int, set[int]] = {}
    for kind in _COMPUTING:
        for call in rank.of_kind(kind):
            steps.setdefault(call.counted_step, set()).add(call.step)
    snapshots = {}
    for event in rank.of_kind(Kind.SNAPSHOT):
        calls = rank.steps[event.step].of_kind(*_COMPUTING)
        is_midway = any(call.seq < event.seq for call in calls)
        snapshots[event.counted_step] = event.step + is_midway
    return _TrueNumbers(
        {count: found for count, found in steps.items() if found != {count}},
        {count: step for count, step in snapshots.items() if step != count},
    )


@summarised
def thinned_steps(rank: Rank) -> list[int]:
    return [
        step.number
        for step in (rank.steps if "detail" in dropped_from(rank) else ())
        if not all(reading.has_detail for event in step.events for reading in event.readings)
    ]


def dropped_from(rank: Rank) -> dict[str, list[int]]:
    return dict(folder.last_notes(rank.file)[Note.DROPPED] or {})
