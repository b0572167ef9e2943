"""A rank's events and steps: read whole, or a chapter at a time by an outline of the whole.

Steps can only be told apart with all events at hand. The outline keeps that result in a hundredth
of the room, so that another process can read just the steps that it looks at.
"""

import bisect
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.events import Event, load_events
from ranktrace._analyzer.trace.lazy_list import LazyList
from ranktrace._analyzer.trace.steps import Step, StepEnding, divide_into_steps
from ranktrace._analyzer.trace.updates import Update, find_updates
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import TraceFile

_ENDINGS = list(StepEnding)
_STEP = np.dtype(
    [("ending", "u1"), ("last", "i8"), ("stop", "i8"), ("segment", "i4"), ("chapter", "i4")]
)
_CHAPTER = np.dtype(
    [("first", "i4"), ("stop", "i4"), ("events", "i8"), ("reading", "i8"), ("reading_stop", "i8")]
)


class StepTable(NamedTuple):
    """Events are named by their rows. A chapter is the fewest steps that refer to no others."""

    steps: np.ndarray
    chapters: np.ndarray
    update_calls: np.ndarray
    update_steps: np.ndarray
    kinds: dict[str, np.ndarray]  # the step of each event


class LoadedSteps:
    def __init__(self, file: TraceFile) -> None:
        self.events = load_events(file)
        self.steps = divide_into_steps(self.events)
        self.updates = [update for step in self.steps for update in step.updates]
        self.kinds: dict[str, list[Event]] = {}
        for event in self.events:
            self.kinds.setdefault(event.kind, []).append(event)
        self._rows = file.tables.length("events")

    def outline(self) -> StepTable:
        stops = [step.last.last_seq + 1 for step in self.steps if step.last] + [self._rows]
        steps = np.zeros(len(self.steps), _STEP)
        steps["ending"] = [_ENDINGS.index(step.ending) for step in self.steps]
        steps["last"] = [step.last.seq if step.last else -1 for step in self.steps]
        steps["stop"] = stops
        steps["segment"] = [step.segment for step in self.steps]
        chapters = []
        for number, (first, stop) in enumerate(pairwise([0, *self._chapter_stops(stops)])):
            steps["chapter"][first:stop] = number
            events = [event for step in self.steps[first:stop] for event in step.events]
            rows = [reading.row for event in events for reading in event.readings]
            chapters.append(
                (first, stop, len(events), min(rows, default=0), max(rows, default=-1) + 1)
            )
        return StepTable(
            steps,
            np.array(chapters, _CHAPTER),
            np.array([update.call.seq for update in self.updates], "i8"),
            np.array([step.number for step in self.steps for _ in step.updates], "i4"),
            {kind: np.array([e.step for e in each], "i4") for kind, each in self.kinds.items()},
        )

    def _chapter_stops(self, stops: Sequence[int]) -> list[int]:
        reach = list(range(len(self.steps)))  # the last step that each one goes with

        def join(one: int, other: int) -> None:
            reach[min(one, other)] = max(reach[min(one, other)], one, other)

        for step in self.steps:
            for call in filter(None, [step.last, *(update.call for update in step.updates)]):
                if call.step != step.number:
                    join(call.step, step.number)
        for event in self.events:
            if event.end_seq and event.end_seq >= stops[event.step]:
                join(event.step, bisect.bisect_right(stops, event.end_seq))
            for other in (event.parent, event.link):
                if other and other.step != event.step:
                    join(other.step, event.step)
        return [number + 1 for number, last in enumerate(accumulate(reach, max)) if last == number]


class LazySteps:
    """What was read stays, so that an event is always the same object."""

    def __init__(self, file: TraceFile, outline: StepTable) -> None:
        self._file, self._outline = file, outline
        self._read: dict[int, Step] = {}
        self.steps = LazyList(np.arange(len(outline.steps)), lambda number: [self._step(number)])
        self.updates = LazyList(outline.update_steps, lambda number: self._step(number).updates)
        self.kinds = {kind: self._of_kind(kind) for kind in outline.kinds}

    @cached_property
    def events(self) -> LazyList[Event]:
        steps = np.sort(np.concatenate([np.empty(0, "i4"), *self._outline.kinds.values()]))
        return LazyList(steps, lambda number: self._step(number).events)

    def outline(self) -> StepTable:
        return self._outline

    def _of_kind(self, kind: str) -> LazyList[Event]:
        def of_step(number: int) -> list[Event]:
            return [event for event in self._step(number).events if event.kind == kind]

        return LazyList(self._outline.kinds[kind], of_step)

    def _step(self, number: int) -> Step:
        if number not in self._read:
            self._read_chapter(self._outline.steps["chapter"][number])
        return self._read[number]

    def _read_chapter(self, chapter: int) -> None:
        first, stop, count, *readings = self._outline.chapters[chapter].item()
        rows = self._outline.steps[first:stop].tolist()
        start = self._outline.steps["stop"].item(first - 1) if first else 0
        stops = [each for _, _, each, _, _ in rows]
        events = load_events(self._file, range(start, stops[-1]), range(*readings))
        if len(events) != count:
            raise TraceError(f"{self._file.path} was thinned while it was being read; try again")
        by_seq = {event.seq: event for event in events}
        steps = [
            Step(_ENDINGS[ending], by_seq.get(last), self._updates(number, by_seq), number, segment)
            for number, (ending, last, _, segment, _) in enumerate(rows, first)
        ]
        for event in events:
            step = steps[bisect.bisect_right(stops, event.seq)]
            event.step = step.number
            step.events.append(event)
        self._read.update(enumerate(steps, first))

    def _updates(self, number: int, by_seq: dict[int, Event]) -> list[Update]:
        span = self._outline.update_steps.searchsorted(np.array([number, number + 1], "i4"))
        calls = self._outline.update_calls[slice(*span)].tolist()
        return list(find_updates(by_seq[seq] for seq in calls))
