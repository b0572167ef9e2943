"""One process of a run: its events and steps, and what it recorded about itself."""

import bisect
import copy
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ranktrace._analyzer.trace.events import (
    CollectiveEvent,
    Event,
    ExceptionEvent,
    ExitEvent,
    KindDetails,
    KindOutcome,
    ModelEvent,
)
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
    """The trace of one rank. Its events are read when they are first asked for.

    `number`, `steps`, `events` and `of_kind` are public for users' own rules.
    """

    def __init__(self, number: int, file: TraceFile, *, is_running: bool = False) -> None:
        self.number = number
        self.file = file
        self.is_running = is_running  # just before its rows were read, which may lack its end
        self.damaged_tensors: set[str] = set()  # why files of them could not be read, so far

    # Events and steps

    @property
    def events(self) -> list[Event] | LazyList[Event]:
        """All events, in the order in which they began."""
        return self._step_source.events

    @property
    def steps(self) -> list[Step] | LazyList[Step]:
        """The finished steps and then the tail."""
        return self._step_source.steps

    @property
    def step_count(self) -> int:
        """The number of finished steps, which is also the number of the tail."""
        return len(self._step_source.steps) - 1

    @property
    def updates(self) -> list[Update] | LazyList[Update]:
        """All updates, with those that a loss scaler skipped."""
        return self._step_source.updates

    def of_kind(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> Sequence[Event[KindDetails, KindOutcome]]:
        """Return all events of a kind, in order."""
        return self._step_source.kinds.get(kind) or []

    def event(self, step: int, seq: int) -> Event:
        """Return the event with a sequence number, without reading any other step than its own."""
        events = self.steps[step].events
        return events[bisect.bisect_left(events, seq, key=lambda event: event.seq)]

    # How the events are read

    @property
    def is_read(self) -> bool:
        """Whether the steps are known, from reading all events or from a `StepTable`."""
        return "_step_source" in vars(self)

    def read_lazily(self, table: StepTable) -> None:
        """Take the steps from a table, and from now on read only those that are asked for."""
        self._step_source = LazySteps(self.file, table)

    def reopened(self, *, is_running: bool) -> "Rank":
        """Return a copy for a later look at the same rows. Its command may have ended since."""
        rank = copy.copy(self)
        rank.is_running = is_running
        for cached_name in ("launch", "why_recording_stopped"):
            vars(rank).pop(cached_name, None)
        return rank

    @cached_property
    def _step_source(self) -> LoadedSteps | LazySteps:
        return LoadedSteps(self.file)

    # The process

    @cached_property
    def process(self) -> dict[str, Any]:
        """The note `process`: its host, versions, environment and so on."""
        return dict(self.file.note(Note.PROCESS) or {})

    @cached_property
    def versions(self) -> dict[str, str]:
        """The versions of Python, the libraries and the GPU's driver, by name."""
        return {**self.process.get("versions", {}), **(self.file.note(Note.VERSIONS) or {})}

    @cached_property
    def launch(self) -> Launch | None:
        """The `trace record` command that started it."""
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

    def group_of(self, collective: CollectiveEvent) -> tuple[int, ...]:
        """Return the ranks that take part in a collective, or none if they are not known."""
        group = self.file.note(Note.GROUP + collective.details["group"])
        return tuple(sorted(group["ranks"])) if group else ()

    # How it ended

    @property
    def exception(self) -> ExceptionEvent | None:
        """The exception that ended the process."""
        exceptions = self.of_kind(Kind.EXCEPTION)
        return exceptions[0] if exceptions else None

    @property
    def exit(self) -> ExitEvent | None:
        """The event of its exit. None if the process was killed or still runs."""
        exits = self.of_kind(Kind.EXIT)
        return exits[0] if exits else None

    @property
    def ended_well(self) -> bool:
        """Whether it exited with status 0 and without an exception."""
        return self.exit is not None and not self.exception and not self.exit.details["status"]

    @property
    def last_alive(self) -> float:
        """When it was last known to run, in seconds since the epoch, to within a heartbeat."""
        heartbeat = run_folder.last_notes(self.file)[Note.ALIVE] or 0
        last_event = self.events[-1].start_ns / 1e9 if self.events else 0
        return float(max(heartbeat, last_event))

    # What its trace lacks

    @cached_property
    def why_recording_stopped(self) -> str | None:
        """The cause, if recording stopped while the process went on, as on a full disk."""
        cause = run_folder.last_notes(self.file)[Note.STOPPED]
        return str(cause) if cause else None

    def is_cut_short_before(self, step: int) -> bool:
        """Return whether the process went on, but the trace lacks the end of this step."""
        is_cut = self.file.tables.damage or self.why_recording_stopped
        return bool(is_cut) and step >= self.step_count

    def has_gap_in(self, step: int) -> bool:
        """Return whether a probe failed, recording was paused, or the trace ends, in a step."""
        if self.is_cut_short_before(step):
            return True
        for gap in self.of_kind(Kind.GAP):
            if gap.step == step and "unread" not in gap.details:
                return True
        events = self.steps[step].events if step <= self.step_count else []
        for pause in self.of_kind(Kind.PAUSE):
            if pause.step == step or (events and pause.spans(events[0])):
                return True
        return False

    @cached_property
    def reduced_stretches(self) -> list[Event]:
        """The pauses in which the recorder took only small readings, for lack of a kernel."""
        return [pause for pause in self.of_kind(Kind.PAUSE) if "cause" in pause.details]

    def is_read_in_part(self, call: Event) -> bool:
        """Return whether the recorder left out the large readings of a call."""
        return any(pause.spans(call) for pause in self.reduced_stretches)

    # Names of models

    def shared_name(self, owner: str) -> str:
        """Return what every rank calls a model. A rank's own labels follow its order of use."""
        return self._shared_names.get(owner, owner)

    @cached_property
    def _shared_names(self) -> dict[str, str]:
        """Wrapped models come first, since only one rank may have built some of the others."""
        wrapped = [wrap.details["model"] for wrap in self.of_kind(Kind.DDP_WRAP)]

        def order(model: ModelEvent) -> tuple[int, int]:
            wrap = wrapped.index(model.subject) if model.subject in wrapped else len(wrapped)
            return wrap, model.details["born"]

        names: dict[str, str] = {}
        seen: Counter[str] = Counter()
        for model in sorted(self.of_kind(Kind.MODEL), key=order):
            name = model.details["class"]
            seen[name] += 1
            names[model.subject] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        return names
