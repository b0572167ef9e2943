"""Prints lines to the terminal, and lays out the paragraphs, tables and source lines of all views.

Lines are rich `Text` objects. Nothing that comes from a trace can act as rich markup or as an
escape sequence.
"""

import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ranktrace._analyzer.report.content.formatting import replace_control_characters
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import with_callers
from ranktrace._tracer.format.locations import Location

Lines = Iterator[Text]

_PARAGRAPH_WIDTH = 100


class _PipeAwareConsole(Console):
    """On a closed pipe rich would exit with status 1, which for `trace` means a finding."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        silence(self.file)
        if not self.stderr:  # our remarks on stderr may go unread
            raise BrokenPipeError


def write(lines: Iterable[Text], *, to_stderr: bool = False) -> None:
    """Print `lines`, with colour if the stream is a terminal."""
    console = _PipeAwareConsole(
        stderr=to_stderr,
        color_system=None if os.environ.get("NO_COLOR") else "auto",  # None also turns off bold
        highlight=False,
        markup=False,
        emoji=False,
        soft_wrap=True,
    )
    for line in lines:
        console.print(_sanitize(line))


def plain_text(lines: Iterable[Text]) -> str:
    """Return what `write` would print, without colour."""
    return "\n".join(_sanitize(line).plain for line in lines)


def silence(stream: IO[str]) -> None:
    """Point a broken stream at /dev/null, so that Python does not flush it and complain at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _sanitize(line: Text) -> Text:
    line.plain = replace_control_characters(line.plain).replace("\t", " ").replace("\n", " ")
    line.rstrip()
    return line


def paragraph(text: str, indent: str = "", style: str = "") -> Lines:
    """Yield `text` wrapped at spaces only, so that names and paths stay whole."""
    width = _PARAGRAPH_WIDTH - len(indent)
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        yield Text(indent + line, style)


def table(
    rows: Sequence[Sequence[str | Text]], right: Iterable[int] = (), indent: str = ""
) -> Lines:
    """Yield `rows` in aligned columns, leaving out any column that is empty throughout.

    `right` has the indexes of the columns that align to the right.
    """
    text_rows = []
    for row in rows:
        text_rows.append([Text(cell) if isinstance(cell, str) else cell for cell in row])
    widths = []
    for column in zip(*text_rows, strict=True):
        widths.append(max(cell_len(cell.plain) for cell in column))
    right_aligned = set(right)
    for cells in text_rows:
        shown = []
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            cell.align("right" if index in right_aligned else "left", width)
            if width:
                shown.append(cell)
        yield Text(indent) + Text("  ").join(shown)


def heading(*names: str) -> list[Text]:
    """Return the row of column titles for a `table`."""
    return [Text(name, "bold") for name in names]


def source_lines(run: Run, sites: Iterable[tuple[Location, str]], indent: str = "  ") -> Lines:
    """Yield a line for each location and its label: `train.py:62 |  loss.backward()   <- label`."""
    shown = list(with_callers(sites))
    places = [format_location(run, site.location) for site in shown]
    width = max(map(cell_len, places), default=0)
    for site, place in zip(shown, places, strict=True):
        padding = " " * (width - cell_len(place))
        label = f"   <- {site.label}" if site.label else ""
        source = run.source_line(site.location)
        yield Text.assemble(indent, (f"{place}{padding} |  ", "cyan"), source, (label, "dim"))


def suggestion(label: str, command: str, indent: str = "") -> Text:
    """Return a line that suggests a command, such as `Next: trace check traces/run`."""
    return Text.assemble(f"{indent}{label}: ", (command, "bold"))


def warnings(messages: Iterable[str]) -> Lines:
    """Yield each message after `warning: `."""
    for message in messages:
        yield Text.assemble(("warning: ", "bold yellow"), message)
