"""Chosen steps as lanes of bars, as many as a budget of bytes allows."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from tracer.format.vocabulary import Kind

from ...collectives import POINT_TO_POINT
from ...events import Event
from ...finding import Finding
from ...rank import Rank
from ...run import Run
from ..describe import describe_event
from .bars import Bar, Mark, bars
from .escaping import script_data
from .excerpts import place
from .labels import clipped, ranks_label
from .series import Json

_BUDGET_BYTES = 4_000_000
_MOST_STEPS = 400
_MOST_LANES = 8


def timelines(run: Run, findings: Sequence[Finding], wanted: Iterable[int]) -> Json:
    """`wanted` are the steps that other parts of the page lead to."""
    drawing = _Drawing(run, findings)
    tail = run.step_count
    of_findings = [finding.step for finding in findings]
    ends = [step for step in (tail, tail - 1, 0) if step >= 0]
    nearby = [step + offset for step in of_findings for offset in (1, -1)]
    order = chain(of_findings[:10], ends, of_findings, nearby, wanted, _spread(tail))
    steps: dict[int, Json] = {}
    size = 0
    for step in order:
        if size + drawing.bytes_of_texts > _BUDGET_BYTES or len(steps) == _MOST_STEPS:
            break
        if step not in steps and 0 <= step <= tail:
            steps[step] = drawing.step(step)
            size += len(script_data(steps[step]).encode())
    return {"tail": tail, "steps": steps, "texts": list(drawing.texts)}


def _spread(count: int) -> Iterator[int]:
    """Ever finer, so that any first part covers the run evenly."""
    for power in reversed(range(count.bit_length())):
        yield from range(2**power, count, 2 ** (power + 1))


class _Drawing:
    def __init__(self, run: Run, findings: Sequence[Finding]) -> None:
        self._run, self._findings = run, findings
        self.texts: dict[str, int] = {}  # most recur in every step, so bars hold their numbers
        self.bytes_of_texts = 0
        self._places: dict[object, tuple[int, int]] = {}
        self._collectives: dict[int, dict[str, list[int]]] = {}

    def step(self, step: int) -> Json:
        findings = [finding for finding in self._findings if finding.step == step]
        groups = self._lanes(step, findings)
        shown = sorted(groups[:_MOST_LANES], key=lambda group: group[0].number)
        events = [_events(group[0], step) for group in shown]
        origin = min((each[0].start_ns for each in events if each), default=0)
        hidden = [rank.number for group in groups[_MOST_LANES:] for rank in group]
        return {
            "lanes": [self._lane(group, step, findings, origin) for group in shown],
            "hidden": ranks_label(hidden) if hidden else "",
        }

    def _lanes(self, step: int, findings: Sequence[Finding]) -> list[list[Rank]]:
        """Beyond a few, ranks that made the same calls share one. The blamed and rare first."""
        ranks = self._run.ranks.values()
        if len(ranks) <= _MOST_LANES:
            return [[rank] for rank in ranks]
        blamed = {rank for finding in findings for rank in finding.blame}
        named = [set(finding.blame or finding.ranks) for finding in findings]
        alike: dict[object, list[Rank]] = defaultdict(list)
        for rank in ranks:
            calls = tuple((e.name, e.stack[:1], e.succeeded) for e in _events(rank, step))
            parts = tuple(rank.number in each for each in named)
            alike[calls, parts, step > rank.step_count].append(rank)
        return sorted(alike.values(), key=lambda group: (group[0].number not in blamed, len(group)))

    def _lane(self, group: list[Rank], step: int, findings: Sequence[Finding], origin: int) -> Json:
        rank = group[0]
        lane: Json = {
            "label": ranks_label([each.number for each in group]),
            "drawn": rank.number if len(group) > 1 else None,
            "reached": step <= rank.step_count,
            "bars": [],
            "omitted": 0,
        }
        if not (events := _events(rank, step)):
            return lane
        marks = [
            Mark(site, index == 0)
            for finding in findings
            if rank.number in (finding.blame or finding.ranks)
            for index, site in enumerate(finding.sites)
        ]
        marks.sort(key=lambda mark: not mark.is_culprit)
        drawn, omitted = bars(rank, step, marks)
        last = rank.steps[step].last
        end_ns = (last and last.end_ns) or max(event.end_ns or event.start_ns for event in events)
        rows = [self._bar(rank, bar, events[0], origin, end_ns) for bar in drawn]
        return lane | {"bars": rows, "omitted": omitted}

    def _bar(self, rank: Rank, bar: Bar, opening: Event, origin: int, end_ns: int) -> list[object]:
        """timeline.js names these fields in `unpack`. Bars are cut off at the ends of the step."""
        first, last = bar.events[0], bar.events[-1]
        is_open = last.end_seq is None
        mark = "" if bar.mark is None else "culprit" if bar.mark.is_culprit else "related"
        style = filter(None, [bar.family, mark, "" if first.succeeded else "failed"])
        repeats = f" \u00d7{len(bar.events)}" if len(bar.events) > 1 else ""
        return [
            self._text(clipped(first.name, 80) + repeats),
            self._text(_remark(bar)),
            self._text(" ".join(style)),
            self._text(bar.mark.label if bar.mark else ""),
            *self._place(first),
            first.seq - opening.seq,
            None if is_open else last.last_seq - opening.seq,
            (max(first.start_ns, opening.start_ns) - origin) // 1000,
            (min(last.end_ns or end_ns, end_ns) - origin) // 1000,
            self._identity(rank, first),
        ]

    def _place(self, event: Event) -> tuple[int, int]:
        """Its file and line, and the source there."""
        key = event.stack[:1]
        if key not in self._places:
            at = event.stack[0] if event.stack else None
            where, source = (place(self._run, at), self._run.source_line(at)) if at else ("", "")
            self._places[key] = self._text(where), self._text(source)
        return self._places[key]

    def _identity(self, rank: Rank, event: Event) -> str:
        """Equal on all ranks of one collective: a group matches its calls by their order."""
        if not _is_of_a_group(event):
            return ""
        if rank.number not in self._collectives:
            by_group = self._collectives[rank.number] = defaultdict[str, list[int]](list)
            for call in filter(_is_of_a_group, rank.of_kind(Kind.COLLECTIVE)):
                by_group[call.details["group"]].append(call.seq)
        group = event.details["group"]
        position = bisect.bisect_left(self._collectives[rank.number][group], event.seq)
        return f"{self._text(group)}:{position}"

    def _text(self, text: str) -> int:
        text = clipped(text)
        if text not in self.texts:
            self.texts[text] = len(self.texts)
            self.bytes_of_texts += len(script_data(text).encode())
        return self.texts[text]


def _events(rank: Rank, step: int) -> list[Event]:
    return rank.steps[step].events if step <= rank.step_count else []


def _remark(bar: Bar) -> str:
    first, *others = dict.fromkeys(map(describe_event, bar.events))
    return f"{first} … {describe_event(bar.events[-1])}" if others else first


def _is_of_a_group(event: Event) -> bool:
    return event.kind == Kind.COLLECTIVE and event.subject not in POINT_TO_POINT
