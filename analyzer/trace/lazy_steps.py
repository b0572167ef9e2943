"""The two ways in which a `Rank` holds its events and steps: all loaded, or read on demand.

Dividing events into steps takes all events of a rank. A worker does that with `LoadedSteps`, and
sends back the rank's index, which is about a hundredth of the size. With the index, `LazySteps`
reads only the steps that the main process looks at.
"""

import bisect
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.events import Event, load_events
from ranktrace._analyzer.trace.index.steps import ENDINGS, StepChunks
from ranktrace._analyzer.trace.lazy_list import LazyList
from ranktrace._analyzer.trace.steps import Step, divide_into_steps
from ranktrace._analyzer.trace.updates import Update, find_updates
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import TraceFile


class StepTable(NamedTuple):
    """The two tables of a rank's index that `LazySteps` needs."""

    rows: np.ndarray
    chunks: StepChunks


class LoadedSteps:
    """All events of a trace file, divided into steps."""

    def __init__(self, file: TraceFile) -> None:
        self.events = load_events(file)
        self.steps = divide_into_steps(self.events)
        self.updates: list[Update] = []
        for step in self.steps:
            self.updates += step.updates
        self.kinds: dict[str, list[Event]] = {}
        for event in self.events:
            self.kinds.setdefault(event.kind, []).append(event)


class LazySteps:
    """Has the attributes of `LoadedSteps`, but reads a chunk of steps when it is first used.

    A step stays in memory once it is read, so that an event is always the same object.
    """

    def __init__(self, file: TraceFile, table: StepTable) -> None:
        rows, chunks = table
        self._file = file
        self._step_rows = rows
        self._chunks = chunks
        self._loaded: dict[int, Step] = {}
        self.steps = LazyList(np.arange(len(rows)), lambda number: [self._step(number)])
        self.updates = LazyList(chunks.update_steps, lambda number: self._step(number).updates)
        self.kinds = {kind: self._events_of_kind(kind) for kind in chunks.event_steps}

    @cached_property
    def events(self) -> LazyList[Event]:
        steps = np.concatenate([np.empty(0, "i4"), *self._chunks.event_steps.values()])
        return LazyList(np.sort(steps), lambda number: self._step(number).events)

    def _events_of_kind(self, kind: str) -> LazyList[Event]:
        def events_of_step(number: int) -> list[Event]:
            return [event for event in self._step(number).events if event.kind == kind]

        return LazyList(self._chunks.event_steps[kind], events_of_step)

    def _step(self, number: int) -> Step:
        if number not in self._loaded:
            self._load_chunk(self._chunks.chunk_of(number))
        return self._loaded[number]

    def _load_chunk(self, chunk: np.void) -> None:
        first_step, stop_step, event_count, first_reading, stop_reading = chunk.item()
        rows = self._step_rows[first_step:stop_step]
        stops = rows["stop"].tolist()
        start = self._step_rows["stop"].item(first_step - 1) if first_step else 0
        events = load_events(
            self._file, range(start, stops[-1]), range(first_reading, stop_reading)
        )
        if len(events) != event_count:
            raise TraceError(f"{self._file.path} was thinned while it was being read; try again")

        by_seq = {event.seq: event for event in events}
        steps = []
        for number, (ending, last_seq, _, segment) in enumerate(rows.tolist(), first_step):
            updates = self._updates_of(number, by_seq)
            steps.append(Step(ENDINGS[ending], by_seq.get(last_seq), updates, number, segment))
        for event in events:
            step = steps[bisect.bisect_right(stops, event.seq)]
            event.step = step.number
            step.events.append(event)
        self._loaded.update(enumerate(steps, first_step))

    def _updates_of(self, number: int, by_seq: dict[int, Event]) -> list[Update]:
        # Values of the array's own dtype spare NumPy a converted copy of it.
        start, stop = self._chunks.update_steps.searchsorted(np.array([number, number + 1], "i4"))
        seqs = self._chunks.update_seqs[start:stop].tolist()
        return list(find_updates(by_seq[seq] for seq in seqs))
