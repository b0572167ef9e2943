"""Prints lines so that nothing from a trace can act as markup or as an escape sequence."""

import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ranktrace._analyzer.report.content.formatting import replace_control_characters
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import with_callers
from ranktrace._tracer.format.locations import Location

Lines = Iterator[Text]

_WIDTH = 100
_ENVIRONMENT = re.compile(r"^.*/(?=(?:site|dist)-packages/)")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means a finding. Our remarks on stderr can go unread."""
        self.quiet = True
        silence(self.file)
        if not self.stderr:
            raise BrokenPipeError


def write(lines: Iterable[Text], *, to_stderr: bool = False) -> None:
    console = _Console(
        stderr=to_stderr,
        color_system=None if os.environ.get("NO_COLOR") else "auto",  # not even bold
        highlight=False,
        markup=False,
        emoji=False,
        soft_wrap=True,
    )
    for line in lines:
        console.print(_harmless(line))


def plain_text(lines: Iterable[Text]) -> str:
    return "\n".join(_harmless(line).plain for line in lines)


def silence(stream: IO[str]) -> None:
    """So that Python does not try again, and complain, when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _harmless(line: Text) -> Text:
    line.plain = replace_control_characters(line.plain).replace("\t", " ").replace("\n", " ")
    line.rstrip()
    return line


def paragraph(text: str, indent: str = "", style: str = "") -> Lines:
    """Wrapped at spaces only, so that names and paths stay whole."""
    options = {"break_long_words": False, "break_on_hyphens": False}
    for line in textwrap.wrap(text, _WIDTH - len(indent), **options):  # type: ignore[arg-type]
        yield Text(indent + line, style)


def table(
    rows: Sequence[Sequence[str | Text]], right: Iterable[int] = (), indent: str = ""
) -> Lines:
    """`right` numbers the columns that align to the right. Empty columns vanish."""
    cells = [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    to_right = set(right)
    for row in cells:
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cell.align("right" if index in to_right else "left", width)
        yield Text(indent) + Text("  ").join(c for c, w in zip(row, widths, strict=True) if w)


def heading(*names: str) -> list[Text]:
    return [Text(name, "bold") for name in names]


def format_location(run: Run, location: Location) -> str:
    """A file of an installed package is given from `site-packages` on."""
    file = _ENVIRONMENT.sub("", run.short_path(location.file))
    return f"{file}:{location.line}"


def source_lines(run: Run, sites: Iterable[tuple[Location, str]], indent: str = "  ") -> Lines:
    """`train.py:62 |  loss.backward()   <- label`."""
    described = [
        (format_location(run, at), run.source_line(at), label) for at, label in with_callers(sites)
    ]
    width = max((cell_len(where) for where, _, _ in described), default=0)
    for where, source, label in described:
        padded = where + " " * (width - cell_len(where))
        remark = (f"   <- {label}" if label else "", "dim")
        yield Text.assemble(indent, (f"{padded} |  ", "cyan"), source, remark)


def suggestion(label: str, command: str, indent: str = "") -> Text:
    return Text.assemble(f"{indent}{label}: ", (command, "bold"))


def warnings(messages: Iterable[str]) -> Lines:
    for message in messages:
        yield Text.assemble(("warning: ", "bold yellow"), message)
