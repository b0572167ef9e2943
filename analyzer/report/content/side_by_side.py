"""Compares a run with a good one for `trace report --against`: setup and first divergence."""

from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.diff import entry
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.report.content.comparison import describe_compared, describe_divergence
from ranktrace._analyzer.report.content.formatting import (
    ReportTable,
    TableRow,
    bounded_table,
    truncated,
)
from ranktrace._analyzer.report.content.run import describe_run, describe_script, describe_start
from ranktrace._analyzer.report.content.source import SourceExcerpt, source_excerpts
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.sites import Site
from ranktrace._tracer.format.errors import TraceError

_COLUMNS = ("", "This run", "The good run")
_MAX_SENTENCE_LENGTH = 2000


class SideBySide(NamedTuple):
    """The content of a report's section "Beside the good run"."""

    good: Run
    outcome: str  # one sentence: equal, different from some step on, or not comparable
    table: ReportTable  # the facts of both runs, and the settings in which they differ
    notes: Sequence[str] = ()
    comparison: DiffResult | None = None  # set if the runs diverge, and it has this run's steps
    step: int | None = None  # this run's step in which they diverge
    first: str = ""  # a sentence on the first divergence
    excerpts: Sequence[SourceExcerpt] = ()  # the source at the first divergence


def side_by_side(run: Run, good: Run) -> SideBySide:
    """Diff `run` against `good`, and return what a report shows of that."""
    rows: list[TableRow] = [
        ("run", str(run.path), str(good.path)),
        ("size", describe_run(run), describe_run(good)),
        ("script", describe_script(run), describe_script(good)),
        ("started", describe_start(run), describe_start(good)),
    ]
    try:
        diff = entry.diff(run, good)
    except TraceError as error:
        outcome = f"Their values cannot be compared: {error}."
        return SideBySide(good, outcome, bounded_table(_COLUMNS, rows))

    # The diff swaps its sides if `run` resumes `good`, and then counts the good run's steps.
    is_swapped = diff.runs[0] is not run
    table = bounded_table(_COLUMNS, rows + _setup_rows(diff, is_swapped))
    notes = _notes(diff)

    if first := diff.first:
        step = f"step {first.step} of the good one" if is_swapped else f"step {first.step}"
        return SideBySide(
            good,
            f"The runs part ways in {step}.",
            table,
            notes,
            comparison=None if is_swapped else diff,
            step=None if is_swapped else first.step,
            first=truncated(f"First, {describe_divergence(diff, first)}.", _MAX_SENTENCE_LENGTH),
            excerpts=source_excerpts(diff.run_of(first) or run, map(Site, first.site.stack[:1])),
        )
    if stop := diff.stop:
        return SideBySide(
            good,
            f"{stop.summary}. Until then the runs show no difference.",
            table,
            notes=[note for note in notes if note != f"{stop.summary}."],
            step=stop.step if stop.run is run else None,
            first=stop.detail,
            excerpts=source_excerpts(stop.run, map(Site, stop.lines)),
        )
    if any(each.status != RunStatus.COMPLETE for each in diff.runs):
        return SideBySide(good, "The runs show no difference as far as they go.", table, notes)
    return SideBySide(good, f"The runs are equal in {describe_compared(diff)}.", table, notes)


def _setup_rows(diff: DiffResult, is_swapped: bool) -> list[TableRow]:
    rows: list[TableRow] = []
    for setting in diff.setup:
        if setting.topic == "command":  # the row "script" shows that
            continue
        ours, theirs = (setting.b, setting.a) if is_swapped else (setting.a, setting.b)
        rows.append((f"{setting.topic}: {setting.name}", ours or "none", theirs or "none"))
    return rows


def _notes(diff: DiffResult) -> list[str]:
    notes = []
    if diff.resume:
        earlier, later = diff.sides
        notes.append(f"{later} continues {earlier}: its step 0 is step {diff.resume.step} there.")
    notes += diff.explanation.remarks
    for divergence in diff.later:
        notes.append(f"Then in step {divergence.step}, {describe_divergence(diff, divergence)}.")
    notes += diff.notes
    if not diff.tolerance.is_exact:
        notes.append(f"Allowed for: {diff.tolerance.describe()}.")
    return notes
