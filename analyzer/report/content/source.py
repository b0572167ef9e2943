"""The user's source around the lines that a finding or an exception names."""

from collections.abc import Iterable
from textwrap import dedent
from typing import NamedTuple

from ranktrace._analyzer.report.text.terminal import format_location
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, with_callers
from ranktrace._tracer.format.reading.reader import Location

_CONTEXT = 2
_LONGEST_LINE = 400


class ExcerptLine(NamedTuple):
    number: int
    text: str
    part: str  # "culprit" for the most telling site, "related" for the others, else empty
    label: str


class SourceExcerpt(NamedTuple):
    place: str
    function: str
    lines: list[ExcerptLine]  # empty if the trace does not hold the source


def source_excerpts(run: Run, sites: Iterable[Site]) -> list[SourceExcerpt]:
    """The most telling first. Sites whose surroundings touch share one."""
    groups: list[list[Site]] = []
    for site in with_callers(sites):
        near = (g for g in groups if any(_touch(site.location, each.location) for each in g))
        if group := next(near, None):
            group.append(site)
        else:
            groups.append([site])
    return [_excerpt(run, group, has_culprit=group is groups[0]) for group in groups]


def _touch(a: Location, b: Location) -> bool:
    return a.file == b.file and abs(a.line - b.line) <= 2 * _CONTEXT + 1


def _excerpt(run: Run, sites: list[Site], has_culprit: bool) -> SourceExcerpt:
    first = sites[0].location
    source = run.source_lines(first.file)
    labels = {site.location.line: site.label for site in reversed(sites)}
    parts = dict.fromkeys(labels, "related") | ({first.line: "culprit"} if has_culprit else {})
    numbers = range(max(min(labels) - _CONTEXT, 1), min(max(labels) + _CONTEXT, len(source)) + 1)
    texts = dedent("\n".join(source[number - 1].rstrip() for number in numbers)).split("\n")
    lines = [
        ExcerptLine(number, text[:_LONGEST_LINE], parts.get(number, ""), labels.get(number, ""))
        for number, text in zip(numbers, texts, strict=False)
    ]
    for end in (0, -1):
        while lines and not lines[end].text and not lines[end].part:
            del lines[end]
    function = "" if first.function == "<module>" else first.function
    return SourceExcerpt(format_location(run, first), function, lines)
