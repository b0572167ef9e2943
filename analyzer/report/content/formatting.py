"""Formats the small pieces of any report: numbers, labels, tables and commands to suggest.

A trace may be huge, or crafted by a stranger. So texts and tables have a bounded size, and
characters that a terminal or a browser would act on are replaced.
"""

import shlex
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted, span_of_ranks

# How many ranges `span_of` may give for steps, ranks or attempts within a sentence.
MAX_RANGES = 6
_RANGES_IN_SHORTENED_LABEL = 3

_MAX_TABLE_ROWS = 32
_MAX_CELL_LENGTH = 400

_CONTROL_CHARACTERS = [*range(9), *range(11, 32), *range(127, 160)]  # all but tab and line feed
_BIDIRECTIONAL_OVERRIDES = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SURROGATES = range(0xD800, 0xE000)  # from file names that are not UTF-8
_REPLACEMENTS = dict.fromkeys(
    [*_CONTROL_CHARACTERS, *_BIDIRECTIONAL_OVERRIDES, *_SURROGATES], "\N{REPLACEMENT CHARACTER}"
)

TableRow = tuple[str, ...]


class ReportTable(NamedTuple):
    """A table of bounded size. Make one with `bounded_table`."""

    columns: TableRow
    rows: list[TableRow]
    omitted: int  # the number of rows for which there was no room


def bounded_table(columns: TableRow, rows: list[TableRow]) -> ReportTable:
    """Return a table of the first `rows`, with long cells cut short."""
    shown = []
    for row in rows[:_MAX_TABLE_ROWS]:
        shown.append(tuple(truncated(cell, _MAX_CELL_LENGTH) for cell in row))
    return ReportTable(columns, shown, len(rows) - len(shown))


def format_number(value: object) -> str:
    """Return a float with four significant digits, None as nothing, and anything else as is."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


def replace_control_characters(text: str) -> str:
    """Return `text` with invisible control characters replaced. Tabs and line feeds stay."""
    return text.translate(_REPLACEMENTS)


def truncated(text: str, max_length: int = 200) -> str:
    """Return `text`, cut to `max_length` characters with an ellipsis if it is longer."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length - 1]}…"


def ranks_label(ranks: Collection[int]) -> str:
    """Return a short label for some ranks: `ranks 0-3`, or `ranks 0, 8, 16, … (128 ranks)`."""
    ranges = span_of_ranks(ranks).split(", ")
    if len(ranges) <= MAX_RANGES:
        return ", ".join(ranges)
    return f"{', '.join(ranges[:_RANGES_IN_SHORTENED_LABEL])}, … ({counted(len(ranks), 'rank')})"


def short_command(command: Sequence[str], max_length: int) -> str:
    """Return a command from its script on. A launcher's options are long, and alike in all runs."""
    scripts = [index for index, word in enumerate(command) if word.endswith(".py")]
    start = scripts[0] if scripts else 0
    words = [PurePosixPath(command[start]).name, *command[start + 1 :]]
    return truncated(shlex.join(words), max_length)


def trace_command(name: str, run: Run, *options: object, names_attempt: bool = True) -> str:
    """Return `trace NAME RUN OPTIONS` for the user to paste into a shell.

    If the run has several attempts, the command names this one, unless `names_attempt` is False.
    """
    path = str(run.path)
    if path.startswith("-"):  # it would be taken for an option
        path = f"./{path}"
    words: list[object] = ["trace", name, path]
    if names_attempt and len(run.attempts) > 1:
        words += ["--attempt", run.attempt]
    return shlex.join(map(str, [*words, *options]))
