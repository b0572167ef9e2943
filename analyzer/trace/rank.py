"""One process of a run: its events and steps, and what it said about itself."""

import bisect
import copy
from collections import Counter
from functools import cached_property
from typing import Any, cast

from ranktrace._analyzer.trace.events import Event, KindDetails, KindOutcome
from ranktrace._analyzer.trace.lazy_list import LazyList
from ranktrace._analyzer.trace.lazy_steps import LazySteps, LoadedSteps, StepTable
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Kind, Note


class Rank:
    def __init__(self, number: int, file: TraceFile, *, is_running: bool = False) -> None:
        self.number = number
        self.file = file
        self.is_running = is_running  # just before its rows were read, which may lack its end
        self.damaged_tensors: set[str] = set()  # why files of them could not be read, so far

    @property
    def events(self) -> list[Event] | LazyList[Event]:
        return self._story.events

    @property
    def steps(self) -> list[Step] | LazyList[Step]:
        """The finished steps and then the tail."""
        return self._story.steps

    @property
    def step_count(self) -> int:
        return len(self._story.steps) - 1

    @property
    def updates(self) -> list[Update] | LazyList[Update]:
        """Skipped ones too."""
        return self._story.updates

    @property
    def last_alive(self) -> float:
        """In seconds since the epoch, to within the watchdog's beat."""
        beat = run_folder.last_notes(self.file)[Note.ALIVE] or 0
        return float(max(beat, self.events[-1].start_ns / 1e9 if self.events else 0))

    def of_kind(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> list[Event[KindDetails, KindOutcome]]:
        return cast("list[Event]", self._story.kinds.get(kind) or [])

    def event(self, step: int, seq: int) -> Event:
        events = self.steps[step].events
        return events[bisect.bisect_left(events, seq, key=lambda event: event.seq)]

    @property
    def is_read(self) -> bool:
        """Whole or in outline."""
        return "_story" in vars(self)

    def again(self, *, is_running: bool) -> "Rank":
        """For a later look at the same rows. Its command may have ended since."""
        rank = copy.copy(self)
        rank.is_running = is_running
        vars(rank).pop("launch", None)
        vars(rank).pop("why_recording_stopped", None)
        return rank

    def outline(self) -> StepTable:
        return self._story.outline()

    def go_by(self, outline: StepTable) -> None:
        """From now on, read only the steps that are asked for."""
        self._story = LazySteps(self.file, outline)

    @cached_property
    def process(self) -> dict[str, Any]:
        return dict(self.file.note(Note.PROCESS) or {})

    @cached_property
    def launch(self) -> Launch | None:
        return run_folder.launch_of(self.file)

    @property
    def settings(self) -> RecordingSettings:
        return self.launch.settings if self.launch else RecordingSettings()

    @property
    def world_size(self) -> int:
        return int((self.file.note(Note.RANK) or {}).get("world_size", 1))

    @property
    def is_grouped(self) -> bool:
        """Whether it joined a process group."""
        return bool((self.file.note(Note.RANK) or {}).get("from_process_group"))

    @cached_property
    def why_recording_stopped(self) -> str | None:
        """If it did so while the process went on, as on a full disk."""
        cause = run_folder.last_notes(self.file)[Note.STOPPED]
        return str(cause) if cause else None

    @property
    def exception(self) -> Event | None:
        """The one that ended the process."""
        return next(iter(self.of_kind(Kind.EXCEPTION)), None)

    @property
    def exit(self) -> Event | None:
        """None if the process was killed or still runs."""
        return next(iter(self.of_kind(Kind.EXIT)), None)

    @property
    def ended_well(self) -> bool:
        return self.exit is not None and not self.exception and not self.exit.details["status"]

    def is_cut_short_before(self, step: int) -> bool:
        """Whether the process went on, and the trace lacks the end of this step."""
        is_cut = self.file.tables.damage or self.why_recording_stopped
        return bool(is_cut) and step >= self.step_count

    def has_gap_in(self, step: int) -> bool:
        """Whether a probe failed, the recording was paused, or the trace breaks off, in a step."""
        if self.is_cut_short_before(step):
            return True
        for gap in self.of_kind(Kind.GAP):
            if gap.step == step and "unread" not in gap.details:
                return True
        events = self.steps[step].events if step <= self.step_count else []
        pauses = self.of_kind(Kind.PAUSE)
        return any(p.step == step or (events and p.spans(events[0])) for p in pauses)

    def group_of(self, collective: Event) -> tuple[int, ...]:
        """The ranks that take part; empty if unknown."""
        group = self.file.note(Note.GROUP + collective.details["group"])
        return tuple(sorted(group["ranks"])) if group else ()

    def shared_name(self, owner: str) -> str:
        """What every rank calls a model. A rank's own labels follow the order of first use."""
        return self._shared_names.get(owner, owner)

    @cached_property
    def _story(self) -> LoadedSteps | LazySteps:
        return LoadedSteps(self.file)

    @cached_property
    def _shared_names(self) -> dict[str, str]:
        """Wrapped models come first, since only one rank may have built some of the others."""
        wrapped = [wrap.details["model"] for wrap in self.of_kind(Kind.DDP_WRAP)]

        def order(model: Event) -> tuple[int, int]:
            wrap = wrapped.index(model.subject) if model.subject in wrapped else len(wrapped)
            return wrap, model.details["born"]

        names: dict[str, str] = {}
        seen: Counter[str] = Counter()
        for model in sorted(self.of_kind(Kind.MODEL), key=order):
            name = model.details["class"]
            seen[name] += 1
            names[model.subject] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        return names
