"""The steps in a rank's index: a row for each, and the chunks in which they can be read.

Events are named by `seq`, which is also their row in the file's table `events`.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.steps import Step, StepEnding

ENDINGS = list(StepEnding)
STEP_ROW = np.dtype(
    [
        ("ending", "u1"),  # an index into ENDINGS
        ("last_seq", "i8"),  # of the call whose return ends the step; -1 for the tail
        ("stop", "i8"),  # the first row of `events` after the step
        ("segment", "i4"),
    ]
)
_CHUNK_ROW = np.dtype(
    [
        ("first_step", "i4"),
        ("stop_step", "i4"),
        ("event_count", "i8"),
        ("first_reading", "i8"),  # a row of the file's table `readings`
        ("stop_reading", "i8"),
    ]
)


class StepChunks(NamedTuple):
    """What `LazySteps` needs to read some steps of a rank without the others.

    A chunk is a shortest stretch of steps whose events refer to no other step. It is mostly one
    step, but a collective that is awaited in the next step joins two, for example.
    """

    rows: np.ndarray  # a `_CHUNK_ROW` for each chunk
    chunk_of_step: np.ndarray
    update_seqs: np.ndarray  # the call of each update
    update_steps: np.ndarray
    event_steps: dict[str, np.ndarray]  # the step of each event, by kind

    def chunk_of(self, step: int) -> np.void:
        """Return the row of the chunk that has a step."""
        row: np.void = self.rows[self.chunk_of_step[step]]
        return row


def step_rows(steps: Sequence[Step], event_rows: int) -> np.ndarray:
    """Return a `STEP_ROW` for each step. `event_rows` is the length of the table `events`."""
    rows = []
    for step in steps:
        ending = ENDINGS.index(step.ending)
        if step.last is None:
            rows.append((ending, -1, event_rows, step.segment))
        else:
            rows.append((ending, step.last.seq, step.last.last_seq + 1, step.segment))
    return np.array(rows, STEP_ROW)


def step_chunks(steps: Sequence[Step], stops: Sequence[int]) -> StepChunks:
    """Divide steps into chunks. `stops` is the column `stop` of their rows."""
    rows = [_chunk_row(steps, chunk) for chunk in _chunk_ranges(steps, stops)]
    chunks = np.array(rows, _CHUNK_ROW)
    lengths = chunks["stop_step"] - chunks["first_step"]

    update_seqs = []
    update_steps = []
    event_steps: dict[str, list[int]] = defaultdict(list)
    for step in steps:
        for update in step.updates:
            update_seqs.append(update.call.seq)
            update_steps.append(step.number)
        for event in step.events:
            event_steps[event.kind].append(step.number)
    return StepChunks(
        rows=chunks,
        chunk_of_step=np.repeat(np.arange(len(chunks), dtype="i4"), lengths),
        update_seqs=np.array(update_seqs, "i8"),
        update_steps=np.array(update_steps, "i4"),
        event_steps={kind: np.array(numbers, "i4") for kind, numbers in event_steps.items()},
    )


def _chunk_row(steps: Sequence[Step], chunk: range) -> tuple[int, ...]:
    event_count = 0
    reading_rows = []
    for number in chunk:
        events = steps[number].events
        event_count += len(events)
        for event in events:
            for reading in event.readings:
                reading_rows.append(reading.row)
    first_reading = min(reading_rows, default=0)
    stop_reading = max(reading_rows, default=-1) + 1
    return chunk.start, chunk.stop, event_count, first_reading, stop_reading


def _chunk_ranges(steps: Sequence[Step], stops: Sequence[int]) -> Iterator[range]:
    # For each step, the last step that must be read together with it.
    reach = list(range(len(steps)))
    for step in steps:
        for other in _other_steps_referred_to(step, stops):
            earlier, later = sorted((step.number, other))
            reach[earlier] = max(reach[earlier], later)

    first = 0
    last = 0
    for number, reached in enumerate(reach):
        last = max(last, reached)
        if last == number:
            yield range(first, number + 1)
            first = number + 1


def _other_steps_referred_to(step: Step, stops: Sequence[int]) -> set[int]:
    """Return the steps that hold a caller, a link or an end of this step's events and updates."""
    others = {update.call.step for update in step.updates}
    if step.last is not None:
        others.add(step.last.step)
    stop = stops[step.number]
    for event in step.events:
        if event.end_seq and event.end_seq >= stop:
            others.add(bisect.bisect_right(stops, event.end_seq))
        if event.parent is not None:
            others.add(event.parent.step)
        if event.link is not None:
            others.add(event.link.step)
    others.discard(step.number)
    return others
