"""The verdicts on all attempts of a run, for each format. The first one is the default attempt's.

With one attempt, these give what the format gives for it alone.
"""

from collections.abc import Sequence
from dataclasses import replace

from rich.text import Text

from ranktrace._analyzer.check.attempts import CheckedAttempt, attempt_warnings, sorted_by_attempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Severity
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.describe import describe_run, describe_tally
from ranktrace._analyzer.report.content.findings import Headline, headline
from ranktrace._analyzer.report.content.formatting import short_command
from ranktrace._analyzer.report.content.run import ReportTable, bounded_table
from ranktrace._analyzer.report.json import Json, finding_json, verdict_json
from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.report.text.findings import recording_lines, summary_lines, verdict_lines
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted, span_of

_TONES = ("error", "warning", "info", "unsure", "clean")  # the gravest first
_STYLES = {"error": "bold red", "warning": "bold yellow", "clean": "bold green"}


def overall_headline(checked: Sequence[CheckedAttempt]) -> Headline:
    if len(checked) == 1:
        return headline(*checked[0])
    tone = min((headline(*each).tone for each in checked), key=_TONES.index)
    if faulty := [run.attempt for run, verdict in checked if _has_news(verdict)]:
        tally = describe_tally(_merged(checked))
        text = f"{tally} in {span_of(faulty, 'attempt', 6)}, of {len(checked)} attempts"
    else:
        text = f"No findings in {counted(len(checked), 'attempt')}"
    if damaged := [run.attempt for run, _ in checked if run.damage]:
        text = f"The trace is damaged in {span_of(damaged, 'attempt', 6)}. {text}"
    elif incomplete := [run.attempt for run, _ in checked if run.warnings]:
        text += f". The trace is incomplete in {span_of(incomplete, 'attempt', 6)}"
    return Headline(text, tone)


def attempts_table(checked: Sequence[CheckedAttempt]) -> ReportTable:
    """Those with findings come first, since it has room for only so many."""
    ordered = sorted(sorted_by_attempt(checked), key=lambda each: not _has_news(each.verdict))
    rows: list[tuple[str, ...]] = []
    for run, verdict in ordered:
        rules = ", ".join(dict.fromkeys(finding.rule for finding in verdict.findings))
        tally = f"{describe_tally(verdict)}: {rules}" if rules else describe_tally(verdict)
        if verdict.ignored:
            tally += f" ({verdict.ignored} ignored)"
        rows.append((f"attempt {run.attempt}", _script(run), describe_run(run), tally))
    return bounded_table(("Attempt", "Script", "Run", "Findings"), rows)


def attempts_json(checked: Sequence[CheckedAttempt]) -> Json:
    """`applied` and `skipped` are the default attempt's. Each attempt has its own too."""
    answers = {run.attempt: verdict_json(run, verdict) for run, verdict in checked}
    result = dict(answers[checked[0].run.attempt])
    findings, withheld, attempts = [], [], []
    for run, verdict in sorted_by_attempt(checked):
        answer = answers[run.attempt]
        findings += [_with_attempt(finding, run.attempt) for finding in answer.pop("findings")]
        withheld += [_with_attempt(finding_json(run, f), run.attempt) for f in verdict.withheld]
        facts = {"attempt": run.attempt, "status": str(run.status), "steps": run.step_count}
        attempts.append({**facts, "ranks": list(run.ranks), **answer})
    findings.sort(key=lambda finding: list(Severity).index(finding["severity"]))
    ignored = sum(verdict.ignored for _, verdict in checked)
    warnings = attempt_warnings(checked)
    return result | {
        "findings": findings,
        "withheld": withheld,
        "ignored": ignored,
        "warnings": warnings,
        "attempts": attempts,
    }


def attempts_lines(
    checked: Sequence[CheckedAttempt], *, with_findings: bool = True
) -> terminal.Lines:
    """The attempts with findings in full, or else the default one. Then a line for each."""
    shown = [each for each in checked if _has_news(each.verdict) or each.verdict.against]
    for run, verdict in sorted_by_attempt(shown or checked[:1]):
        if len(checked) > 1:
            yield attempt_heading(run)
        if with_findings:
            yield from verdict_lines(run, verdict)
        else:
            yield from summary_lines(run, verdict)
        if len(checked) > 1:
            yield Text()
    if len(checked) > 1:
        yield from _table_lines(checked)
        yield Text.assemble(_headline_text(checked), ".")


def attempts_recording_lines(checked: Sequence[CheckedAttempt]) -> terminal.Lines:
    if len(checked) == 1:
        yield from recording_lines(*checked[0])
        return
    run = checked[0].run
    yield Text.assemble(f"trace: recorded {run.path}. ", _headline_text(checked), ".")
    yield from _table_lines(checked)
    is_quiet = not any(_has_news(verdict) for _, verdict in checked)
    name = "show" if is_quiet and run.status == RunStatus.COMPLETE else "check"
    yield terminal.suggestion("Next", trace_command(name, run, names_attempt=False))


def attempt_heading(run: Run) -> Text:
    return Text(f"Attempt {run.attempt}: {_script(run)}".removesuffix(": "), "bold underline")


def _has_news(verdict: CheckResult) -> bool:
    return bool(verdict.findings or verdict.withheld)


def _merged(checked: Sequence[CheckedAttempt]) -> CheckResult:
    findings = [finding for _, verdict in checked for finding in verdict.findings]
    findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    withheld = [finding for _, verdict in checked for finding in verdict.withheld]
    return replace(checked[0].verdict, findings=findings, withheld=withheld, shortfall="")


def _with_attempt(finding: Json, attempt: int) -> Json:
    effects = [_with_attempt(effect, attempt) for effect in finding["effects"]]
    return finding | {"attempt": attempt, "effects": effects}


def _script(run: Run) -> str:
    """The process's own arguments, since one command may start several scripts."""
    argv = next(iter(run.ranks.values())).process.get("argv")
    return short_command([str(word) for word in argv], 60) if argv else ""


def _table_lines(checked: Sequence[CheckedAttempt]) -> terminal.Lines:
    table = attempts_table(checked)
    yield from terminal.table(table.rows, indent="  ")
    if table.omitted:
        yield Text(f"  and {table.omitted} more")


def _headline_text(checked: Sequence[CheckedAttempt]) -> Text:
    text, tone = overall_headline(checked)
    return Text(text, _STYLES.get(tone, "bold"))
