"""Findings as a compiler would print them, and the verdict after a recording."""

from collections.abc import Iterable

from rich.text import Text

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.describe import (
    describe_effect,
    describe_failure,
    describe_run,
    describe_tally,
    has_trained,
    is_conclusive,
)
from ranktrace._analyzer.report.text.terminal import Lines, paragraph, source_lines, suggestion
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.stored import steps_without_detail
from ranktrace._analyzer.words import counted, some_of, span_of, span_of_ranks

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.INFO: "bold blue"}
_MOST_AFTER_RECORDING = 3


def verdict_lines(run: Run, verdict: CheckResult) -> Lines:
    yield from findings_lines(run, verdict.findings)
    yield from summary_lines(run, verdict)


def findings_lines(run: Run, findings: Iterable[Finding]) -> Lines:
    for finding in findings:
        yield from finding_lines(run, finding)
        if not run.was_recorded_from_python:
            yield suggestion(
                "See it happen", trace_command("replay", run, "--step", finding.step), "  "
            )
        yield Text()


def summary_lines(run: Run, verdict: CheckResult) -> Lines:
    against = f", against {some_of(list(map(str, verdict.against)))}" if verdict.against else ""
    yield Text.assemble(_tally(run, verdict), f" in {run.path} ({describe_run(run)}){against}.")
    yield from _withheld_lines(run, verdict.withheld)
    if not has_trained(run):
        yield Text("The run trained nothing: it has no backward pass and no update.")
    if thin := {step for rank in run.ranks.values() for step in steps_without_detail(rank)}:
        steps = span_of(thin, "step", 6)
        yield from paragraph(
            f"Single tensors of {steps} were dropped and not seen; see --max-size."
        )
    for note in verdict.notes:
        yield from paragraph(note)
    if verdict.ignored:
        yield Text(f"{counted(verdict.ignored, 'finding')} ignored, as you asked.")
    if verdict.alarms:  # which should stay on the screen
        counts = (
            f"Applied {counted(len(verdict.applied), 'rule')} and skipped {len(verdict.skipped)}"
        )
        yield Text(f"{counts}; --format json lists them.", "dim")
        return
    yield from paragraph(f"Applied: {', '.join(verdict.applied) or 'none'}.", style="dim")
    for reason, rules in verdict.skipped_by_reason.items():
        yield from paragraph(f"Skipped, as {reason}: {', '.join(rules)}.", style="dim")


def finding_lines(run: Run, finding: Finding) -> Lines:
    yield _title(finding)
    yield from paragraph(finding.message, "  ")
    yield from source_lines(run, finding.sites)
    yield from paragraph(finding.consequence, "  ")
    for effect in finding.effects:
        yield from paragraph(describe_effect(effect), "  ")
    yield from paragraph(f"Fix: {finding.remedy}", "  ")


def recording_lines(run: Run, verdict: CheckResult) -> Lines:
    """A few lines, since they follow all that the job has printed."""
    yield Text.assemble(
        f"trace: recorded {run.path} ({describe_run(run)}). ", _tally(run, verdict), "."
    )
    for finding in verdict.alarms[:_MOST_AFTER_RECORDING]:
        yield _title(finding)
        yield from paragraph(finding.message, "  ")
        yield from source_lines(run, finding.sites[:1])
    if verdict.findings or verdict.withheld:
        yield suggestion("Next", trace_command("check", run))
    elif run.status in (RunStatus.CRASHED, RunStatus.KILLED):
        yield suggestion("Next", trace_command("show", run, "--step", run.step_count))
    else:
        yield suggestion("Next", trace_command("show", run))


def failure_lines(run: Run) -> Lines:
    if failure := run.first_exception:
        yield from paragraph(describe_failure(run) or "", style="red")
        yield from source_lines(run, [(frame, "") for frame in failure[1].stack[:1]])


def _withheld_lines(run: Run, findings: Iterable[Finding]) -> Lines:
    for finding in findings:
        yield Text.assemble("Withheld, as the trace lacks a part of that step: ", _title(finding))
        yield from source_lines(run, finding.sites[:1])


def _title(finding: Finding) -> Text:
    blame = f", caused by {span_of_ranks(finding.blame)}" if finding.blame else ""
    return Text.assemble(
        (f"{finding.severity}[{finding.rule}]", _STYLES[finding.severity]),
        (f" step {finding.step}, {span_of_ranks(finding.ranks)}{blame}", "bold"),
    )


def _tally(run: Run, verdict: CheckResult) -> Text:
    if verdict.findings:
        return Text(describe_tally(verdict), _STYLES[verdict.findings[0].severity])
    if verdict.withheld:
        return Text(describe_tally(verdict), _STYLES[Severity.WARNING])
    return Text(describe_tally(verdict), "bold green" if is_conclusive(run, verdict) else "bold")
