"""Builds the timeline of one step for timeline.js: a lane for each rank, with a bar for each call.

`bars` chooses a lane's calls. This file chooses the lanes, adds the calls that a rank should have
made, and encodes all of it compactly.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.distributed.hangs.waits import open_waits
from ranktrace._analyzer.report.content.events import call_pattern, collective_numbers, has_failed
from ranktrace._analyzer.report.content.formatting import ranks_label, truncated
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.report.html.bars import Bar, MarkedLine, bar_label, bar_remark, lane_bars
from ranktrace._analyzer.report.html.escaping import script_data
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._tracer.format.locations import Location

_MAX_LABEL_LENGTH = 80


class StringTable:
    """Numbers the strings of all timelines. Most recur in every step, so bars hold only numbers."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.size = 0  # the bytes that the strings take in the page

    def number(self, text: str) -> int:
        """Return the number of `text`, and add it if it is new."""
        text = truncated(text)
        if text not in self.numbers:
            self.numbers[text] = len(self.numbers)
            self.size += len(script_data(text).encode())
        return self.numbers[text]


class _BarFields(NamedTuple):
    """One bar. The page gets it as a list, in the order that `unpack` in timeline.js expects."""

    name: str
    title: str
    remark: str
    style: str  # CSS classes, with the bar's family first
    note: str  # the label of a finding's line
    place: str
    source: str
    first: int  # the positions of its start and its end among the step's events
    last: int | None  # None if the call never returned
    start: int  # in microseconds since the step began on the earliest lane
    end: int
    identity: int | None  # the same for all ranks' bars of one collective


class _MissingCall(NamedTuple):
    """A call that a rank did not make. It is drawn at the end of the lane."""

    name: str
    remark: str
    style: str
    identity: int | None


class _LaneExtent(NamedTuple):
    """Where one lane's step begins and ends. Bars are cut off there."""

    origin_ns: int  # when the step began on the earliest lane
    start_ns: int
    end_ns: int
    first_seq: int
    last_seq: int


def step_pattern(rank: Rank, step: int) -> Hashable:
    """Return the `call_pattern` of a rank's step, or None if the rank did not reach it."""
    if step > rank.step_count:
        return None
    return call_pattern(rank.steps[step].events)


class LaneBuilder:
    """Builds the lanes of any step of one run."""

    def __init__(
        self,
        run: Run,
        findings: Sequence[Finding],
        strings: StringTable,
        max_lanes: int,
        always_groups: bool = False,
        fault: Event | None = None,
    ) -> None:
        """With `always_groups`, similar ranks share a lane even if there is room for each.

        `fault` is the op that a replay blames.
        """
        self._run = run
        self._findings = findings
        self._strings = strings
        self._max_lanes = max_lanes
        self._always_groups = always_groups
        self._fault = fault
        self._sources: dict[Location, tuple[str, str]] = {}

    def step(self, step: int) -> Json:
        """Return the lanes of a step, and a label for the ranks for which there is no room."""
        findings = [finding for finding in self._findings if finding.step == step]
        groups = self._group_ranks(step, findings)
        shown = sorted(groups[: self._max_lanes], key=lambda group: group[0].number)
        hidden = [rank.number for rank in chain.from_iterable(groups[self._max_lanes :])]
        events_by_lane = [_events(group[0], step) for group in shown]
        origin_ns = min((events[0].start_ns for events in events_by_lane if events), default=0)
        return {
            "lanes": [self._lane(group, step, findings, origin_ns) for group in shown],
            "hidden": ranks_label(hidden) if hidden else "",
        }

    def _group_ranks(self, step: int, findings: Sequence[Finding]) -> list[list[Rank]]:
        """Return the ranks of each lane, with the blamed and then the smallest groups first.

        If there are many ranks, those with the same calls and the same findings share a lane.
        """
        ranks = self._run.ranks.values()
        if len(ranks) <= self._max_lanes and not self._always_groups:
            return [[rank] for rank in ranks]
        blamed = set(chain.from_iterable(finding.blame for finding in findings))
        if self._fault:
            blamed.update(rank.number for rank in ranks if self._fault in _events(rank, step))
        marked_by_finding = [set(_marked_ranks(finding)) for finding in findings]
        groups: dict[Hashable, list[Rank]] = defaultdict(list)
        for rank in ranks:
            marks = tuple(rank.number in marked for marked in marked_by_finding)
            groups[step_pattern(rank, step), marks, rank.number in blamed].append(rank)
        return sorted(groups.values(), key=lambda each: (each[0].number not in blamed, len(each)))

    def _lane(
        self, group: list[Rank], step: int, findings: Sequence[Finding], origin_ns: int
    ) -> Json:
        """Return the lane of a group of ranks, with the calls of its first."""
        rank = group[0]
        own_findings = [finding for finding in findings if rank.number in _marked_ranks(finding)]
        extent = _lane_extent(rank, step, origin_ns)
        encoded = []
        omitted = 0
        if _events(rank, step):
            bars, omitted = lane_bars(rank, step, _marked_lines(own_findings), self._fault)
            encoded = [self._encode(self._call_fields(rank, bar, extent)) for bar in bars]
        for index, missing in enumerate(self._missing_calls(rank, step, bool(own_findings))):
            self._strings.number("")  # its empty place and source are numbered before its name
            encoded.append(self._encode(_missing_call_fields(missing, index, extent)))
        return {
            "label": ranks_label([each.number for each in group]),
            "drawn": rank.number if len(group) > 1 else None,
            "reached": step <= rank.step_count,
            "bars": encoded,
            "omitted": omitted,
            "lacksSync": any(finding.category == Category.SYNC for finding in own_findings),
        }

    def _missing_calls(self, rank: Rank, step: int, is_at_fault: bool) -> Iterator[_MissingCall]:
        """Yield a skipped update, and the collectives in which other ranks wait for this one."""
        if step <= rank.step_count and rank.steps[step].ending == StepEnding.SKIPPED:
            style = "update missing failed" if is_at_fault else "update missing"
            yield _MissingCall("no update", "the gradients were dropped", style, identity=None)
        for wait in open_waits(self._run):
            call = wait.collective.calls[wait.waiting[0].number]
            if call.step == step and rank in wait.absent:
                yield _MissingCall(
                    name=f"missing: {call.name}",
                    remark=f"awaited by {ranks_label([each.number for each in wait.waiting])}",
                    style="collective missing failed",
                    identity=collective_numbers(self._run)[call],
                )

    def _call_fields(self, rank: Rank, bar: Bar, extent: _LaneExtent) -> _BarFields:
        first = bar.events[0]
        last = bar.events[-1]
        name = truncated(bar_label(first), _MAX_LABEL_LENGTH)
        if len(bar.events) > 1:
            name += f" \N{MULTIPLICATION SIGN}{len(bar.events)}"
        classes = [bar.family]
        if bar.mark is not None:
            classes.append("culprit" if bar.mark.is_culprit else "related")
        if has_failed(first):
            classes.append("failed")
        place, source = self._place_and_source(first)
        return _BarFields(
            name=name,
            title=first.name,
            remark=bar_remark(rank.steps[first.step], bar.events),
            style=" ".join(classes),
            note=bar.mark.label if bar.mark else "",
            place=place,
            source=source,
            first=first.seq - extent.first_seq,
            last=None if last.end_seq is None else last.last_seq - extent.first_seq,
            start=(max(first.start_ns, extent.start_ns) - extent.origin_ns) // 1000,
            end=(min(last.end_ns or extent.end_ns, extent.end_ns) - extent.origin_ns) // 1000,
            identity=collective_numbers(self._run).get(first),
        )

    def _place_and_source(self, event: Event) -> tuple[str, str]:
        if not event.stack:
            return "", ""
        location = event.stack[0]
        if location not in self._sources:
            place = format_location(self._run, location)
            self._sources[location] = (place, self._run.source_line(location))
        return self._sources[location]

    def _encode(self, fields: _BarFields) -> list[int | None]:
        return [self._strings.number(each) if isinstance(each, str) else each for each in fields]


def _missing_call_fields(missing: _MissingCall, index: int, extent: _LaneExtent) -> _BarFields:
    position = extent.last_seq - extent.first_seq + 1 + index
    microseconds = (extent.end_ns - extent.origin_ns) // 1000
    return _BarFields(
        name=missing.name,
        title="",
        remark=missing.remark,
        style=missing.style,
        note="",
        place="",
        source="",
        first=position,
        last=position,
        start=microseconds,
        end=microseconds,
        identity=missing.identity,
    )


def _lane_extent(rank: Rank, step: int, origin_ns: int) -> _LaneExtent:
    events = _events(rank, step)
    if not events:
        return _LaneExtent(origin_ns, origin_ns, origin_ns, first_seq=0, last_seq=0)
    closing_call = rank.steps[step].last
    if closing_call and closing_call.end_ns:
        end_ns = closing_call.end_ns
    else:
        end_ns = max(event.end_ns or event.start_ns for event in events)
    last_seq = max(event.last_seq for event in events)
    return _LaneExtent(origin_ns, events[0].start_ns, end_ns, events[0].seq, last_seq)


def _marked_lines(findings: Sequence[Finding]) -> list[MarkedLine]:
    """Return the lines that `findings` name, beginning with each one's first: its culprit."""
    marks = []
    for finding in findings:
        for index, site in enumerate(finding.sites):
            marks.append(MarkedLine(site, is_culprit=index == 0))
    return sorted(marks, key=lambda mark: not mark.is_culprit)


def _marked_ranks(finding: Finding) -> Sequence[int]:
    """Return the ranks in whose lanes a finding's lines are marked."""
    # In a hang, the lines of the ranks that wait tell as much as that of the rank that is late.
    if finding.category == Category.COLLECTIVE:
        return finding.ranks
    return finding.blame or finding.ranks


def _events(rank: Rank, step: int) -> list[Event]:
    return rank.steps[step].events if step <= rank.step_count else []
