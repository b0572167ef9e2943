"""Renders findings as a compiler would print them, for `trace check` and after `trace record`.

Functions that take `attempts` want the default attempt first.
"""

from collections.abc import Iterable, Sequence

from rich.text import Text

from ranktrace._analyzer.check.attempts import CheckedAttempt, sorted_by_attempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.report.content.attempts import (
    attempt_script,
    attempts_table,
    has_findings,
    overall_headline,
)
from ranktrace._analyzer.report.content.findings import (
    describe_effect,
    describe_tally,
    is_conclusive,
)
from ranktrace._analyzer.report.content.formatting import trace_command
from ranktrace._analyzer.report.content.run import (
    describe_run,
    describe_steps_without_detail,
    has_trained,
)
from ranktrace._analyzer.report.text.terminal import (
    Lines,
    paragraph,
    source_lines,
    suggestion,
    table,
)
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted, some_of, span_of_ranks

_SEVERITY_STYLES = {
    Severity.ERROR: "bold red",
    Severity.WARNING: "bold yellow",
    Severity.INFO: "bold blue",
}
_TONE_STYLES = {"error": "bold red", "warning": "bold yellow", "clean": "bold green"}
_MAX_FINDINGS_AFTER_RECORDING = 3  # they follow all that the job has printed


def check_lines(attempts: Sequence[CheckedAttempt], *, with_findings: bool = True) -> Lines:
    """Yield the output of `trace check`. Without `with_findings`, yield only its summaries.

    Of several attempts, it shows in full those that have findings or were compared with a good run,
    or else the default one. A table of all attempts follows.
    """
    if len(attempts) == 1:
        yield from _attempt_lines(attempts[0], with_findings)
        return
    shown = [each for each in attempts if has_findings(each.verdict) or each.verdict.against]
    for attempt in sorted_by_attempt(shown or attempts[:1]):
        yield attempt_heading(attempt.run)
        yield from _attempt_lines(attempt, with_findings)
        yield Text()
    yield from _attempts_table_lines(attempts)
    yield Text.assemble(_overall_headline(attempts), ".")


def recording_lines(attempts: Sequence[CheckedAttempt]) -> Lines:
    """Yield the few lines with which `trace record` ends."""
    run, result = attempts[0]
    if len(attempts) == 1:
        yield from _single_recording_lines(run, result)
        return
    yield Text.assemble(f"trace: recorded {run.path}. ", _overall_headline(attempts), ".")
    yield from _attempts_table_lines(attempts)
    is_quiet = not any(has_findings(each.verdict) for each in attempts)
    next_command = "show" if is_quiet and run.status == RunStatus.COMPLETE else "check"
    yield suggestion("Next", trace_command(next_command, run, names_attempt=False))


def attempt_heading(run: Run) -> Text:
    """Return the line above the findings of one of several attempts."""
    return Text(
        f"Attempt {run.attempt}: {attempt_script(run)}".removesuffix(": "), "bold underline"
    )


def findings_lines(run: Run, findings: Iterable[Finding]) -> Lines:
    """Yield each finding, with the command that replays its step."""
    for finding in findings:
        yield from finding_lines(run, finding)
        if not run.was_recorded_from_python:
            replay = trace_command("replay", run, "--step", finding.step)
            yield suggestion("See it happen", replay, "  ")
        yield Text()


def finding_lines(run: Run, finding: Finding) -> Lines:
    """Yield one finding: its title, cause, source lines, consequences and fix."""
    yield _title(finding)
    yield from paragraph(finding.message, "  ")
    yield from source_lines(run, finding.sites)
    yield from paragraph(finding.consequence, "  ")
    for effect in finding.effects:
        yield from paragraph(describe_effect(effect), "  ")
    yield from paragraph(f"Fix: {finding.remedy}", "  ")


def _attempt_lines(attempt: CheckedAttempt, with_findings: bool) -> Lines:
    run, result = attempt
    if with_findings:
        yield from findings_lines(run, result.findings)
    against = ""
    if result.against:
        against = f", against {some_of([str(good) for good in result.against])}"
    yield Text.assemble(_tally(run, result), f" in {run.path} ({describe_run(run)}){against}.")
    yield from caveat_lines(run, result)
    yield from _rules_lines(result)
    can_replay = not run.was_recorded_from_python and run.status != RunStatus.RUNNING
    if can_replay and has_trained(run) and not result.alarms:
        yield suggestion("For faults that no trace shows", trace_command("verify", run))


def caveat_lines(run: Run, result: CheckResult) -> Lines:
    """Yield the reasons why the tally may not be the whole truth."""
    for finding in result.withheld:
        yield Text.assemble("Withheld, as the trace lacks a part of that step: ", _title(finding))
        yield from source_lines(run, finding.sites[:1])
    if not has_trained(run):
        yield Text("The run trained nothing: it has no backward pass and no update.")
    if steps := describe_steps_without_detail(run.ranks.values()):
        message = f"Single tensors of {steps} were dropped and not seen; see --max-size."
        yield from paragraph(message)
    for note in result.notes:
        yield from paragraph(note)
    if result.ignored:
        yield Text(f"{counted(result.ignored, 'finding')} ignored, as you asked.")


def _rules_lines(result: CheckResult) -> Lines:
    """Yield which rules were applied and skipped."""
    if result.alarms:  # the long lists would push the findings off the screen
        counts = f"{counted(len(result.applied), 'rule')} and skipped {len(result.skipped)}"
        yield Text(f"Applied {counts}; --format json lists them.", "dim")
        return
    yield from paragraph(f"Applied: {', '.join(result.applied) or 'none'}.", style="dim")
    for reason, rules in result.skipped_by_reason.items():
        yield from paragraph(f"Skipped, as {reason}: {', '.join(rules)}.", style="dim")


def _single_recording_lines(run: Run, result: CheckResult) -> Lines:
    recorded = f"trace: recorded {run.path} ({describe_run(run)}). "
    yield Text.assemble(recorded, _tally(run, result), ".")
    for finding in result.alarms[:_MAX_FINDINGS_AFTER_RECORDING]:
        yield _title(finding)
        yield from paragraph(finding.message, "  ")
        yield from source_lines(run, finding.sites[:1])
    if has_findings(result):
        yield suggestion("Next", trace_command("check", run))
    elif run.status in (RunStatus.CRASHED, RunStatus.KILLED):
        yield suggestion("Next", trace_command("show", run, "--step", run.step_count))
    else:
        yield suggestion("Next", trace_command("show", run))


def _attempts_table_lines(attempts: Sequence[CheckedAttempt]) -> Lines:
    summary = attempts_table(attempts)
    yield from table(summary.rows, indent="  ")
    if summary.omitted:
        yield Text(f"  and {summary.omitted} more")


def _overall_headline(attempts: Sequence[CheckedAttempt]) -> Text:
    overall = overall_headline(attempts)
    return Text(overall.text, _TONE_STYLES.get(overall.tone, "bold"))


def _title(finding: Finding) -> Text:
    where = f" step {finding.step}, {span_of_ranks(finding.ranks)}"
    if finding.blame:
        where += f", caused by {span_of_ranks(finding.blame)}"
    label = f"{finding.severity}[{finding.rule}]"
    return Text.assemble((label, _SEVERITY_STYLES[finding.severity]), (where, "bold"))


def _tally(run: Run, result: CheckResult) -> Text:
    return Text(describe_tally(result), tally_style(run, result))


def tally_style(run: Run, result: CheckResult) -> str:
    """Return the style of the count of findings. It is green only if none proves something."""
    if result.findings:
        return _SEVERITY_STYLES[result.findings[0].severity]
    if result.withheld:
        return _SEVERITY_STYLES[Severity.WARNING]
    return "bold green" if is_conclusive(run, result) else "bold"
