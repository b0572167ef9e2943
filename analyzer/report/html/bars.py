"""Chooses and labels the bars in one rank's lane of a step's timeline.

A bar is one call, or a series of similar calls. Calls from a line that a finding names are marked.
If a step has too many calls, the least informative ones are left out.
"""

import bisect
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ranktrace._analyzer.report.content.events import describe_event, has_failed, is_metadata_event
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.loss_scaling import scale_call_of
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Kind

_MAX_BARS = 300
_MIN_CALLS_IN_SERIES = 3

# A bar's family gives it its colour. Kinds that are not listed are of the family "other".
_KINDS_BY_FAMILY: dict[str, list[Kind]] = {
    "data": [Kind.BATCH],
    "forward": [Kind.FORWARD, Kind.DDP_FORWARD, Kind.MODULE],
    "backward": [Kind.BACKWARD, Kind.AUTOGRAD_GRAD, Kind.FRAMEWORK_BACKWARD, Kind.MODULE_BACKWARD],
    "collective": [Kind.COLLECTIVE, Kind.WAIT],
    "update": [Kind.OPTIMIZER_STEP, Kind.SCALER_STEP, Kind.UNSCALE, Kind.CLIP, Kind.FRAMEWORK_CLIP],
    "scheduler": [Kind.SCHEDULER_STEP, Kind.FRAMEWORK_SCHEDULER_STEP],
    "no-sync": [Kind.NO_SYNC],
    "failure": [Kind.EXCEPTION, Kind.GAP, Kind.STALL],
}

# Calls as the user would write them. The event's subject fills the braces.
_LABELS: dict[str, str] = {
    Kind.LOADER_PASS: "iter(loader)",
    Kind.BATCH: "batch",
    Kind.AUTOGRAD_GRAD: "autograd.grad()",
    Kind.FRAMEWORK_BACKWARD: "{}()",
    Kind.OPTIMIZER_STEP: "{}.step()",
    Kind.SCHEDULER_STEP: "{}.step()",
    Kind.FRAMEWORK_SCHEDULER_STEP: "{}.step()",
    Kind.ZERO_GRAD: "zero_grad()",
    Kind.CLIP: "{}()",
    Kind.FRAMEWORK_CLIP: "{}()",
    Kind.SCALE_LOSS: "scaler.scale()",
    Kind.UNSCALE: "scaler.unscale_()",
    Kind.SCALER_STEP: "scaler.step()",
    Kind.SCALER_UPDATE: "scaler.update()",
    Kind.WAIT: "wait",
    Kind.NO_SYNC: "no_sync()",
    Kind.DDP_WRAP: "wrap in DDP",
    Kind.DDP_FORWARD: "DDP",
    Kind.PARAMETERS_CHANGED: "parameters changed",
    Kind.MODE: "mode",
    Kind.TAKE_STATE: "{}.state_dict()",
    Kind.LOAD_STATE: "{}.load_state_dict()",
    Kind.SAVE_FILE: "save",
    Kind.LOAD_FILE: "load",
    Kind.WARNING: "{}",
    Kind.EXCEPTION: "{}",
    Kind.SNAPSHOT: "ranktrace takes a snapshot",
    Kind.RESTORE: "ranktrace restores a snapshot",
    Kind.WATCH: "ranktrace watches ops",
    Kind.BLACK_BOX: "ranktrace saves the last batches",
}


class MarkedLine(NamedTuple):
    """A line of source that a finding names."""

    site: Site
    is_culprit: bool  # the finding's cause, and not just related to it

    @property
    def label(self) -> str:
        """The note beside the marked bar."""
        if self.site.label:
            return self.site.label
        return "cause" if self.is_culprit else ""


# A replay names its faulty op exactly, so this mark needs no line.
_REPLAY_FAULT_MARK = MarkedLine(Site(Location("", 0, ""), "at fault"), is_culprit=True)


class Bar(NamedTuple):
    """One call, or a series of similar calls, in a lane."""

    events: list[Event]
    mark: MarkedLine | None

    @property
    def family(self) -> str:
        """The CSS class that gives the bar its colour."""
        for family, kinds in _KINDS_BY_FAMILY.items():
            if self.events[0].kind in kinds:
                return family
        return "other"


def lane_bars(
    rank: Rank, step: int, marks: Sequence[MarkedLine], fault: Event | None = None
) -> tuple[list[Bar], int]:
    """Return the bars of a rank's step, and the number of events for which there was no room.

    If `fault`, the op that a replay blames, is in this step, it is the only culprit.
    """
    events = [event for event in rank.steps[step].events if not is_metadata_event(event)]
    if fault not in events:
        fault = None
    if fault:
        marks = [mark._replace(is_culprit=False) for mark in marks]
    bars = _to_bars([*_open_at_start(rank, events), *events], marks, fault)
    bars = _without_repeated_marks(bars)
    if len(bars) <= _MAX_BARS:
        return bars, 0
    by_importance = sorted(range(len(bars)), key=lambda index: _importance_key(bars, index, fault))
    kept = [bars[index] for index in sorted(by_importance[:_MAX_BARS])]
    return kept, sum(len(bars[index].events) for index in by_importance[_MAX_BARS:])


def bar_label(event: Event) -> str:
    """Return a call's name as the user would write it, short enough for a bar."""
    if event.kind == Kind.OP:
        return event.subject.removeprefix("aten.").removesuffix(".default")
    if event.kind in _LABELS:
        return _LABELS[event.kind].format(event.subject)
    return event.name


def bar_remark(step: Step, events: list[Event]) -> str:
    """Return the remarks on a bar's first call, and on its last if they are not all the same."""
    remarks = [describe_event(event) for event in events]
    first = remarks[0]
    shows_loss = events[0].kind == Kind.BACKWARD and first.startswith("loss")
    if shows_loss and scale_call_of(step, events[0]):
        first = f"scaled {first}"
    if len(set(remarks)) > 1:
        return f"{first} … {remarks[-1]}"
    return first


def _open_at_start(rank: Rank, events: Sequence[Event]) -> list[Event]:
    """Return the calls and the no_sync() block that began in an earlier step and are still open."""
    if not events:
        return []
    first = events[0]
    still_open = []
    blocks = rank.of_kind(Kind.NO_SYNC)
    earlier_blocks = bisect.bisect_left(blocks, first.seq, key=lambda block: block.seq)
    if earlier_blocks and blocks[earlier_blocks - 1].spans(first):
        still_open.append(blocks[earlier_blocks - 1])
    still_open += first.ancestors()
    return sorted(still_open, key=lambda event: event.seq)


def _to_bars(
    events: Sequence[Event], marks: Sequence[MarkedLine], fault: Event | None
) -> list[Bar]:
    """Return a bar for each event, but only one for a series of similar calls."""

    def similarity_key(event: Event) -> object:
        has_callees = not all(map(is_metadata_event, event.children))
        if event is fault or has_failed(event) or has_callees or event.kind == Kind.NO_SYNC:
            return event  # equal to nothing else
        return event.name, event.stack, event.parent

    bars = []
    for _, group in groupby(events, key=similarity_key):
        similar = list(group)
        mark = _REPLAY_FAULT_MARK if similar[0] is fault else _mark_for(similar[0], marks)
        if len(similar) >= _MIN_CALLS_IN_SERIES:
            bars.append(Bar(similar, mark))
        else:
            bars += [Bar([event], mark) for event in similar]
    return bars


def _without_repeated_marks(bars: list[Bar]) -> list[Bar]:
    """Mark only the last of successive bars from one related line, such as a DDP wrap's calls."""
    result = []
    for index, bar in enumerate(bars):
        next_mark = bars[index + 1].mark if index + 1 < len(bars) else None
        if bar.mark and bar.mark == next_mark and not bar.mark.is_culprit:
            result.append(bar._replace(mark=None))
        else:
            result.append(bar)
    return result


def _mark_for(event: Event, marks: Sequence[MarkedLine]) -> MarkedLine | None:
    """Return an event's mark. Findings name lines, so the outermost call of each is marked."""
    for mark in marks:
        line = mark.site.location
        if not _was_called_from(event, line):
            continue
        if not any(_was_called_from(ancestor, line) for ancestor in event.ancestors()):
            return mark
    return None


def _was_called_from(event: Event, line: Location) -> bool:
    return any(frame.line == line.line and frame.file == line.file for frame in event.stack)


def _importance_key(
    bars: list[Bar], index: int, fault: Event | None
) -> tuple[bool, bool, int, int]:
    """Return a key that sorts the bars most worth keeping first.

    Those are marked or failed calls, then the main families, then outer calls, and then those near
    either end of the step. In a replay, ops go by their distance from the faulty op.
    """
    bar = bars[index]
    event = bar.events[0]
    is_ordinary = bar.mark is None and not has_failed(event) and bar.family != "failure"
    if fault and event.kind == Kind.OP:
        return is_ordinary, True, 0, abs(event.seq - fault.seq)
    depth = len(list(event.ancestors()))
    distance_from_ends = min(index, len(bars) - 1 - index)
    return is_ordinary, bar.family == "other", depth, distance_from_ends
