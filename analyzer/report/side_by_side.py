"""A run beside a good one: how they were set up, and where they part."""

from typing import NamedTuple

from tracer.format.errors import TraceError

from ..diff import entry
from ..diff.comparison import Comparison
from ..finding import Site
from ..run import Run
from .describe import describe_compared, describe_divergence, describe_run
from .excerpts import Excerpt, excerpts
from .labels import clipped
from .layout import Table, bounded_table, script_of, started


class SideBySide(NamedTuple):
    good: Run
    outcome: str
    table: Table
    comparison: Comparison | None = None  # None if the values cannot be compared
    step: int | None = None  # in which they part
    first: str = ""
    excerpts: tuple[Excerpt, ...] = ()
    notes: tuple[str, ...] = ()


def side_by_side(run: Run, good: Run) -> SideBySide:
    facts = {"Run": lambda r: str(r.path), "Size": describe_run, "Script": script_of}
    rows = [
        (label, fact(run), fact(good)) for label, fact in (facts | {"Started": started}).items()
    ]
    columns = ("", "This run", "The good run")
    try:
        comparison = entry.diff(run, good)
    except TraceError as error:
        outcome = f"Their values cannot be compared: {error}."
        return SideBySide(good, outcome, bounded_table(columns, rows))
    table, notes = bounded_table(columns, rows), tuple(comparison.notes)
    if not (first := comparison.first):
        outcome = f"The runs are equal in {describe_compared(comparison)}."
        return SideBySide(good, outcome, table, comparison, notes=notes)
    return SideBySide(
        good,
        f"The runs part ways in step {first.step}.",
        table,
        comparison,
        first.step,
        clipped(f"First, {describe_divergence(comparison, first)}.", 2000),
        tuple(excerpts(run, [Site(frame) for frame in first.event.stack[:1]])),
        notes,
    )
