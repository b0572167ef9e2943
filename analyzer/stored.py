"""What a rank's trace holds besides fingerprints, and what was dropped from it."""

from typing import NamedTuple

from tracer.format import folder
from tracer.format.bundle import Bundle, Purpose, bundles_in
from tracer.format.vocabulary import Note

from .rank import Rank
from .remembering import summarised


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

    def steps(purpose: Purpose) -> list[int]:
        return sorted({bundle.step for bundle in bundles if bundle.purpose == purpose})

    return Stored(
        snapshots=steps(Purpose.SNAPSHOT),
        kept=steps(Purpose.KEPT),
        black_boxes=steps(Purpose.BLACK_BOX),
        dropped_snapshots=sorted(dropped.get(Purpose.SNAPSHOT, ())),
        dropped_kept=sorted(set(dropped.get(Purpose.KEPT, ()))),
        dropped_detail=thinned_steps(rank) if "detail" in dropped else [],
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
