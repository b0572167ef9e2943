"""Points at the user's code: a location as `train.py:62`, and the lines around it."""

import re
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, with_callers
from ranktrace._tracer.format.locations import Location

_CONTEXT_LINES = 2  # shown above and below a named line
_MAX_LINE_LENGTH = 400
_PYTHON_ENVIRONMENT = re.compile(r"^.*/(?=(?:site|dist)-packages/)")


class ExcerptLine(NamedTuple):
    """One line of source in an excerpt."""

    number: int
    text: str
    part: str  # "culprit" for the first site's line, "related" for other sites, else empty
    label: str  # the site's label, such as "called from"


class SourceExcerpt(NamedTuple):
    """Consecutive lines of one file, around one or more sites."""

    place: str  # the first site, as `format_location` gives it
    function: str  # empty at a module's top level
    lines: list[ExcerptLine]  # empty if the trace does not hold the source


def format_location(run: Run, location: Location) -> str:
    """Return `file:line`. A file of an installed package is given from `site-packages` on."""
    file = _PYTHON_ENVIRONMENT.sub("", run.short_path(location.file))
    return f"{file}:{location.line}"


def source_excerpts(run: Run, sites: Iterable[Site]) -> list[SourceExcerpt]:
    """Return the source around `sites`, in their order. Sites close together share an excerpt."""
    groups: list[list[Site]] = []
    for site in with_callers(sites):
        for group in groups:
            if any(_contexts_touch(site.location, member.location) for member in group):
                group.append(site)
                break
        else:
            groups.append([site])
    return [_excerpt(run, group, has_culprit=index == 0) for index, group in enumerate(groups)]


def _contexts_touch(a: Location, b: Location) -> bool:
    return a.file == b.file and abs(a.line - b.line) <= 2 * _CONTEXT_LINES + 1


def _excerpt(run: Run, sites: list[Site], has_culprit: bool) -> SourceExcerpt:
    first = sites[0].location
    labels: dict[int, str] = {}  # by line
    for site in sites:
        labels.setdefault(site.location.line, site.label)
    parts = dict.fromkeys(labels, "related")
    if has_culprit:
        parts[first.line] = "culprit"

    source = run.source_lines(first.file)
    first_number = max(min(labels) - _CONTEXT_LINES, 1)
    last_number = min(max(labels) + _CONTEXT_LINES, len(source))
    numbers = range(first_number, last_number + 1)
    block = textwrap.dedent("\n".join(source[number - 1].rstrip() for number in numbers))
    lines = [
        ExcerptLine(number, text[:_MAX_LINE_LENGTH], parts.get(number, ""), labels.get(number, ""))
        for number, text in zip(numbers, block.split("\n"), strict=False)
    ]
    for end in (0, -1):  # drop blank context at the top and at the bottom
        while lines and not lines[end].text and not lines[end].part:
            del lines[end]
    function = "" if first.function == "<module>" else first.function
    return SourceExcerpt(format_location(run, first), function, lines)
