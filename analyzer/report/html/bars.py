"""One rank's step as the bars of its lane."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ranktrace._analyzer.report.content.describe import has_failed, is_metadata_event
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site
from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Kind

_MOST_BARS = 300
_SHORTEST_FOLD = 3
_FAMILIES = {
    "data": [Kind.BATCH],
    "forward": [Kind.FORWARD, Kind.DDP_FORWARD, Kind.MODULE],
    "backward": [Kind.BACKWARD, Kind.FRAMEWORK_BACKWARD, Kind.MODULE_BACKWARD],
    "collective": [Kind.COLLECTIVE, Kind.WAIT],
    "update": [Kind.OPTIMIZER_STEP, Kind.SCALER_STEP, Kind.UNSCALE, Kind.CLIP, Kind.FRAMEWORK_CLIP],
    "scheduler": [Kind.SCHEDULER_STEP, Kind.FRAMEWORK_SCHEDULER_STEP],
    "no-sync": [Kind.NO_SYNC],
    "failure": [Kind.EXCEPTION, Kind.GAP, Kind.STALL],
}
_FAMILY_OF: dict[str, str] = {kind: name for name, kinds in _FAMILIES.items() for kind in kinds}


class MarkedLine(NamedTuple):
    """A line that a finding names."""

    site: Site
    is_culprit: bool

    @property
    def label(self) -> str:
        return self.site.label or ("cause" if self.is_culprit else "")


_AT_FAULT = MarkedLine(Site(Location("", 0, ""), "at fault"), is_culprit=True)


class Bar(NamedTuple):
    events: list[Event]  # one, or a row of like calls
    mark: MarkedLine | None

    @property
    def family(self) -> str:
        return _FAMILY_OF.get(self.events[0].kind, "other")


def bars(
    rank: Rank, step: int, marks: Sequence[MarkedLine], fault: Event | None = None
) -> tuple[list[Bar], int]:
    """Also returns how many events there was no room for. `fault` outranks every mark."""
    events = [event for event in rank.steps[step].events if not is_metadata_event(event)]
    fault = fault if fault in events else None
    marks = [mark._replace(is_culprit=False) for mark in marks] if fault else marks
    every = _without_echoes(list(_folded([*_still_open(rank, events), *events], marks, fault)))
    if len(every) <= _MOST_BARS:
        return every, 0

    def dispensability(index: int) -> tuple[bool, bool, int, int]:
        bar, event = every[index], every[index].events[0]
        is_ordinary = bar.mark is None and not has_failed(event) and bar.family != "failure"
        from_an_end = min(index, len(every) - 1 - index)
        if fault and event.kind == Kind.OP:
            return is_ordinary, True, 0, abs(event.seq - fault.seq)
        return is_ordinary, bar.family == "other", len(list(event.ancestors())), from_an_end

    ranked = sorted(range(len(every)), key=dispensability)
    omitted = sum(len(every[index].events) for index in ranked[_MOST_BARS:])
    return [every[index] for index in sorted(ranked[:_MOST_BARS])], omitted


def _still_open(rank: Rank, events: Sequence[Event]) -> list[Event]:
    """Calls and no_sync() blocks that began in an earlier step."""
    if not events:
        return []
    regions = rank.of_kind(Kind.NO_SYNC)
    before = bisect.bisect_left(regions, events[0].seq, key=lambda region: region.seq)
    enclosing = [region for region in regions[before - 1 : before] if region.spans(events[0])]
    return sorted([*enclosing, *events[0].ancestors()], key=lambda event: event.seq)


def _folded(
    events: Sequence[Event], marks: Sequence[MarkedLine], fault: Event | None
) -> Iterator[Bar]:
    def likeness(event: Event) -> object:
        is_plain = not has_failed(event) and not event.children and event.kind != Kind.NO_SYNC
        return (event.name, event.stack, event.parent) if is_plain and event is not fault else event

    for _, group in groupby(events, key=likeness):
        alike = list(group)
        mark = _AT_FAULT if alike[0] is fault else _mark(alike[0], marks)
        for each in [alike] if len(alike) >= _SHORTEST_FOLD else [[event] for event in alike]:
            yield Bar(each, mark)


def _without_echoes(every: list[Bar]) -> list[Bar]:
    """A line that only plays a part, such as a wrap with its broadcasts, is marked at its end."""
    following = [*(bar.mark for bar in every[1:]), None]
    return [
        Bar(bar.events, None) if mark and mark == bar.mark and not mark.is_culprit else bar
        for bar, mark in zip(every, following, strict=False)
    ]


def _mark(event: Event, marks: Sequence[MarkedLine]) -> MarkedLine | None:
    """A finding names lines and not events, so this marks the outermost calls of those lines."""
    for mark in marks:
        line = mark.site.location[:2]
        if _comes_from(event, line) and not any(_comes_from(e, line) for e in event.ancestors()):
            return mark
    return None


def _comes_from(event: Event, line: tuple[str, int]) -> bool:
    return any(frame[:2] == line for frame in event.stack)
