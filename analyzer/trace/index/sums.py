"""The sums in a rank's index: what it put into each sum over ranks, and what it got back.

Each side of a sum is one `SKETCHED_READING`, whose sketch is a random projection of all its
tensors onto 32 numbers. Sketches are linear, so `distributed/suspect_results.py` can check the sum
on these rows alone.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.sketches import sum_tolerance_of_dtypes
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.readings import replicated_readings
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS
from ranktrace._tracer.format.reading.digests import TensorSet
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

SKETCHED_READING = np.dtype(
    [
        ("tensor_count", "u4"),  # 0 if nothing was read
        ("is_placed", "?"),  # whether each tensor has a known offset within the whole payload
        ("names_hash", "u8"),
        ("values_hash", "u8"),  # the `joint_hash` of the tensors' hashes
        ("tolerance", "f4"),  # infinite if the sum cannot be checked; NaN if that is not known
        ("norm", "f8"),
        ("sketch", "f4", (SKETCH_BUCKETS,)),
    ]
)
SUM_ROW = np.dtype([("input", SKETCHED_READING), ("result", SKETCHED_READING)])

# The details of a DDP forward pass after which backward leaves the plain mean of all gradients.
_PLAIN_DDP = {"sync": True, "unknown": [], "frozen": [], "hook": None}

_SketchedReading = tuple[int, bool, int, int, float, float, np.ndarray]  # as NumPy takes a row
_NOT_READ: _SketchedReading = (0, False, 0, 0, math.inf, 0.0, np.zeros(SKETCH_BUCKETS))
# Stands for several readings, which one row cannot describe. Its NaNs make the sum a suspect.
_UNKNOWN: _SketchedReading = (1, False, 0, 0, math.nan, math.nan, np.zeros(SKETCH_BUCKETS))


class CollectiveSums(NamedTuple):
    """The payloads of those collectives of a rank whose results the trace may hold."""

    collective_rows: np.ndarray  # their rows in the `CollectiveTable`, ascending
    rows: np.ndarray  # a `SUM_ROW` for each


def collective_sums(rank: Rank) -> CollectiveSums:
    """Build the table of what a rank's collectives sent and received."""
    calls: dict[int, Event] = {}
    for row, call in enumerate(rank.of_kind(Kind.COLLECTIVE)):
        # The root of a broadcast receives nothing, but what it sent is needed.
        if call.readings_of(Role.RECEIVED) or call.subject == "broadcast":
            calls[row] = call
    rows = (_sum_row(call, Role.SENT, Role.RECEIVED) for call in calls.values())
    return CollectiveSums(np.array(list(calls), "i4"), np.fromiter(rows, SUM_ROW))


def gradient_sums(rank: Rank) -> np.ndarray:
    """Return a `SUM_ROW` for each applied gradient among the rank's `replicated_readings`.

    Its input is the rank's local gradients, and its result the mean that DDP made of them.
    """

    def rows() -> Iterator[tuple[_SketchedReading, _SketchedReading]]:
        for update, reading in replicated_readings(rank):
            if reading.role != Role.APPLIED_GRADIENT:
                continue
            backward = averaging_backward(rank, update)
            if backward is None:
                yield _NOT_READ, _NOT_READ
            else:
                yield _sum_row(backward, Role.LOCAL_GRADIENT, Role.GRADIENT, reading.owner)

    return np.fromiter(rows(), SUM_ROW)


def averaging_backward(rank: Rank, update: Event) -> Event | None:
    """Return the backward pass before an update, if DDP should have averaged all its gradients."""
    step = rank.steps[update.step]
    ddp_forward = step.last_before(update, Kind.DDP_FORWARD)
    if ddp_forward is None or ddp_forward.details != _PLAIN_DDP:
        return None
    return step.last_before(update, Kind.BACKWARD)


def joint_hash(hashes: np.ndarray) -> int:
    """Combine hashes into one that depends on their order. A single hash stays as it is."""
    return int(hashes.dot(_odd_numbers(len(hashes))))


def _sum_row(
    event: Event, input_role: Role, result_role: Role, owner: str | None = None
) -> tuple[_SketchedReading, _SketchedReading]:
    inputs = event.readings_of(input_role, owner)
    results = event.readings_of(result_role, owner)
    return _sketched(inputs), _sketched(results)


def _sketched(readings: Sequence[Reading]) -> _SketchedReading:
    if not readings:
        return _NOT_READ
    if len(readings) > 1:
        return _UNKNOWN
    digest = readings[0].digest
    if not digest.tensor_count:
        return _NOT_READ
    return (
        digest.tensor_count,
        _is_placed(digest.contents),
        digest.contents.names_hash,
        joint_hash(digest.hashes),
        math.inf if digest.nonfinite else _tolerance(digest.contents),
        digest.norm,
        digest.sketch,
    )


@lru_cache(256)
def _odd_numbers(count: int) -> np.ndarray:
    return np.arange(1, 2 * count, 2, dtype=np.uint64)


@lru_cache(256)
def _tolerance(tensors: TensorSet) -> float:
    dtypes = (layout.get("dtype", "") for layout in tensors.layouts)
    return sum_tolerance_of_dtypes(dtypes) or math.inf


@lru_cache(256)
def _is_placed(tensors: TensorSet) -> bool:
    return all("start" in layout for layout in tensors.layouts)
