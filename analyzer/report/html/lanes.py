"""One step as lanes of bars, in the form that timeline.js draws."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.distributed.hangs.waits import open_waits
from ranktrace._analyzer.report.content.describe import has_failed
from ranktrace._analyzer.report.content.formatting import ranks_label, truncated
from ranktrace._analyzer.report.html.bars import Bar, MarkedLine, bars
from ranktrace._analyzer.report.html.escaping import script_data
from ranktrace._analyzer.report.html.names import remark, short_name
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.links import collective_numbers
from ranktrace._analyzer.report.text.terminal import format_location
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import StepEnding


class StringTable:
    """Most recur in every step, so bars hold their numbers."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.size = 0

    def __call__(self, text: str) -> int:
        text = truncated(text)
        if text not in self.numbers:
            self.numbers[text] = len(self.numbers)
            self.size += len(script_data(text).encode())
        return self.numbers[text]


class LaneBuilder:
    def __init__(
        self,
        run: Run,
        findings: Sequence[Finding],
        texts: StringTable,
        most_lanes: int,
        always_groups: bool = False,
        fault: Event | None = None,
    ) -> None:
        """`fault` is the op that a replay blames."""
        self._fault = fault
        self._run, self._findings, self._text = run, findings, texts
        self._most_lanes, self._always_groups = most_lanes, always_groups
        self._places: dict[object, tuple[int, int]] = {}

    def step(self, step: int) -> Json:
        findings = [finding for finding in self._findings if finding.step == step]
        groups = self._groups(step, findings)
        shown = sorted(groups[: self._most_lanes], key=lambda group: group[0].number)
        events = [_events(group[0], step) for group in shown]
        origin = min((each[0].start_ns for each in events if each), default=0)
        hidden = [rank.number for group in groups[self._most_lanes :] for rank in group]
        return {
            "lanes": [self._lane(group, step, findings, origin) for group in shown],
            "hidden": ranks_label(hidden) if hidden else "",
        }

    def _groups(self, step: int, findings: Sequence[Finding]) -> list[list[Rank]]:
        """Beyond a few, ranks that made the same calls share one. The blamed and rare first."""
        ranks = self._run.ranks.values()
        if len(ranks) <= self._most_lanes and not self._always_groups:
            return [[rank] for rank in ranks]
        blamed = {rank for finding in findings for rank in finding.blame}
        blamed |= {
            rank.number for rank in ranks if self._fault and self._fault in _events(rank, step)
        }
        named = [set(_marked_ranks(finding)) for finding in findings]
        alike: dict[object, list[Rank]] = defaultdict(list)
        for rank in ranks:
            parts = tuple(rank.number in each for each in named)
            alike[calls_of(rank, step), parts, rank.number in blamed].append(rank)
        return sorted(alike.values(), key=lambda group: (group[0].number not in blamed, len(group)))

    def _lane(self, group: list[Rank], step: int, findings: Sequence[Finding], origin: int) -> Json:
        rank, events = group[0], _events(group[0], step)
        ours = [finding for finding in findings if rank.number in _marked_ranks(finding)]
        marks = [
            MarkedLine(site, i == 0) for finding in ours for i, site in enumerate(finding.sites)
        ]
        marks.sort(key=lambda mark: not mark.is_culprit)
        drawn, omitted = bars(rank, step, marks, self._fault) if events else ([], 0)
        last = rank.steps[step].last if events else None
        ends = (event.end_ns or event.start_ns for event in events)
        end_ns = (last and last.end_ns) or max(ends, default=origin)
        rows = [self._bar(rank, bar, events[0], origin, end_ns) for bar in drawn]
        after = max((event.last_seq for event in events), default=0) - (
            events[0].seq if events else 0
        )
        for index, (*words, identity) in enumerate(
            self._missing(rank, step, bool(ours)), after + 1
        ):
            nowhere, when = self._place(None), (end_ns - origin) // 1000
            rows.append([*map(self._text, words), *nowhere, index, index, when, when, identity])
        return {
            "label": ranks_label([each.number for each in group]),
            "drawn": rank.number if len(group) > 1 else None,
            "reached": step <= rank.step_count,
            "bars": rows,
            "omitted": omitted,
            "lacksSync": any(finding.category == Category.SYNC for finding in ours),
        }

    def _missing(
        self, rank: Rank, step: int, is_at_fault: bool
    ) -> Iterator[tuple[str, str, str, str, str, int | None]]:
        """The texts and the identity of a bar for each call that the rank did not make."""
        if step <= rank.step_count and rank.steps[step].ending == StepEnding.SKIPPED:
            style = "update missing" + " failed" * is_at_fault
            yield "no update", "", "the gradients were dropped", style, "", None
        for wait in open_waits(self._run):
            call = wait.collective.calls[wait.waiting[0].number]
            if call.step == step and rank in wait.absent:
                why = f"awaited by {ranks_label([each.number for each in wait.waiting])}"
                identity = collective_numbers(self._run)[call]
                yield f"missing: {call.name}", "", why, "collective missing failed", "", identity

    def _bar(self, rank: Rank, bar: Bar, opening: Event, origin: int, end_ns: int) -> list[object]:
        """timeline.js names these fields in `unpack`. Bars are cut off at the ends of the step."""
        first, last = bar.events[0], bar.events[-1]
        is_open = last.end_seq is None
        mark = "" if bar.mark is None else "culprit" if bar.mark.is_culprit else "related"
        style = filter(None, [bar.family, mark, "failed" if has_failed(first) else ""])
        repeats = f" \u00d7{len(bar.events)}" if len(bar.events) > 1 else ""
        return [
            self._text(truncated(short_name(first), 80) + repeats),
            self._text(first.name),
            self._text(remark(rank.steps[first.step], bar.events)),
            self._text(" ".join(style)),
            self._text(bar.mark.label if bar.mark else ""),
            *self._place(first),
            first.seq - opening.seq,
            None if is_open else last.last_seq - opening.seq,
            (max(first.start_ns, opening.start_ns) - origin) // 1000,
            (min(last.end_ns or end_ns, end_ns) - origin) // 1000,
            collective_numbers(self._run).get(first),
        ]

    def _place(self, event: Event | None) -> tuple[int, int]:
        """Its file and line, and the source there."""
        at = event.stack[0] if event and event.stack else None
        if at not in self._places:
            where, source = (
                (format_location(self._run, at), self._run.source_line(at)) if at else ("", "")
            )
            self._places[at] = self._text(where), self._text(source)
        return self._places[at]


def calls_of(rank: Rank, step: int) -> object:
    """Equal where the same calls came from the same lines."""
    if step > rank.step_count:
        return None
    return tuple((e.name, e.stack[:1], e.succeeded) for e in rank.steps[step].events)


def _marked_ranks(finding: Finding) -> Sequence[int]:
    """In a hang the lines of those who wait tell as much as the line of the one who is late."""
    return (
        finding.ranks if finding.category == Category.COLLECTIVE else finding.blame or finding.ranks
    )


def _events(rank: Rank, step: int) -> list[Event]:
    return rank.steps[step].events if step <= rank.step_count else []
