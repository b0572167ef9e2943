"""A run beside a good one: how they were set up, and where they part."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.diff import entry
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.report.content.describe import (
    describe_compared,
    describe_divergence,
    describe_run,
)
from ranktrace._analyzer.report.content.formatting import truncated
from ranktrace._analyzer.report.content.run import (
    ReportTable,
    TableRow,
    bounded_table,
    script_of,
    started,
)
from ranktrace._analyzer.report.content.source import SourceExcerpt, source_excerpts
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.sites import Site
from ranktrace._tracer.format.errors import TraceError

_COLUMNS = ("", "This run", "The good run")


class SideBySide(NamedTuple):
    good: Run
    outcome: str
    table: ReportTable
    notes: Sequence[str] = ()
    comparison: DiffResult | None = None  # if there is one, and it counts steps as this run does
    step: int | None = None  # in which they part
    first: str = ""
    excerpts: Sequence[SourceExcerpt] = ()


def side_by_side(run: Run, good: Run) -> SideBySide:
    rows: list[TableRow] = [("run", str(run.path), str(good.path))]
    facts = {"size": describe_run, "script": script_of, "started": started}
    rows += [(label, fact(run), fact(good)) for label, fact in facts.items()]
    try:
        comparison = entry.diff(run, good)
    except TraceError as error:
        outcome = f"Their values cannot be compared: {error}."
        return SideBySide(good, outcome, bounded_table(_COLUMNS, rows))
    is_ours = comparison.runs[0] is run  # a resumed run becomes the second side
    for topic, name, a, b in comparison.setup:
        if topic != "command":
            ours, theirs = (a, b) if is_ours else (b, a)
            rows.append((f"{topic}: {name}", ours or "none", theirs or "none"))
    table, notes = bounded_table(_COLUMNS, rows), list(_notes(comparison))
    first, stop = comparison.first, comparison.stop
    if not first and stop:
        return SideBySide(
            good,
            f"{stop.summary}. Until then the runs show no difference.",
            table,
            [note for note in notes if note != f"{stop.summary}."],
            step=stop.step if stop.run is run else None,
            first=stop.detail,
            excerpts=source_excerpts(stop.run, map(Site, stop.lines)),
        )
    if not first:
        outcome = f"The runs are equal in {describe_compared(comparison)}."
        if any(each.status != RunStatus.COMPLETE for each in comparison.runs):
            outcome = "The runs show no difference as far as they go."
        return SideBySide(good, outcome, table, notes)
    return SideBySide(
        good,
        f"The runs part ways in step {first.step}{'' if is_ours else ' of the good one'}.",
        table,
        notes,
        comparison if is_ours else None,
        first.step if is_ours else None,
        truncated(f"First, {describe_divergence(comparison, first)}.", 2000),
        source_excerpts(comparison.run_of(first) or run, map(Site, first.site.stack[:1])),
    )


def _notes(comparison: DiffResult) -> Iterator[str]:
    if resume := comparison.resume:
        earlier, later = comparison.sides
        yield f"{later} continues {earlier}: its step 0 is step {resume.step} there."
    yield from comparison.remarks
    for each in comparison.later:
        yield f"Then in step {each.step}, {describe_divergence(comparison, each)}."
    yield from comparison.notes
    if not comparison.tolerance.is_exact:
        yield f"Allowed for: {comparison.tolerance.describe()}."
