"""Sums up the checks of a run that has several attempts, such as a job that was restarted.

The functions take one `CheckedAttempt` for each attempt, with the default attempt first.
"""

from collections.abc import Sequence
from dataclasses import replace

from ranktrace._analyzer.check.attempts import CheckedAttempt, sorted_by_attempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.report.content.findings import Headline, describe_tally, headline
from ranktrace._analyzer.report.content.formatting import (
    MAX_RANGES,
    ReportTable,
    TableRow,
    bounded_table,
    short_command,
)
from ranktrace._analyzer.report.content.run import describe_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted, span_of

_TONES_GRAVEST_FIRST = ("error", "warning", "info", "unsure", "clean")
_MAX_SCRIPT_LENGTH = 60


def has_findings(result: CheckResult) -> bool:
    """Return whether a check has any finding, counting those that were withheld."""
    return bool(result.findings or result.withheld)


def overall_headline(attempts: Sequence[CheckedAttempt]) -> Headline:
    """Return one headline for all attempts. For a single attempt, that is its own headline."""
    if len(attempts) == 1:
        return headline(*attempts[0])
    tones = [headline(run, result).tone for run, result in attempts]
    faulty = [run.attempt for run, result in attempts if has_findings(result)]
    damaged = [run.attempt for run, _ in attempts if run.damage]
    incomplete = [run.attempt for run, _ in attempts if run.warnings]

    if faulty:
        tally = describe_tally(_merged_result(attempts))
        text = f"{tally} in {_span_of_attempts(faulty)}, of {len(attempts)} attempts"
    else:
        text = f"No findings in {counted(len(attempts), 'attempt')}"
    if damaged:
        text = f"The trace is damaged in {_span_of_attempts(damaged)}. {text}"
    elif incomplete:
        text += f". The trace is incomplete in {_span_of_attempts(incomplete)}"
    return Headline(text, min(tones, key=_TONES_GRAVEST_FIRST.index))


def attempts_table(attempts: Sequence[CheckedAttempt]) -> ReportTable:
    """Return a row for each attempt. Those with findings come first, since room is limited."""
    ordered = sorted(sorted_by_attempt(attempts), key=lambda each: not has_findings(each.verdict))
    rows: list[TableRow] = []
    for run, result in ordered:
        tally = describe_tally(result)
        if rules := ", ".join(dict.fromkeys(finding.rule for finding in result.findings)):
            tally += f": {rules}"
        if result.ignored:
            tally += f" ({result.ignored} ignored)"
        rows.append((f"attempt {run.attempt}", attempt_script(run), describe_run(run), tally))
    return bounded_table(("Attempt", "Script", "Run", "Findings"), rows)


def attempt_script(run: Run) -> str:
    """Return an attempt's script and arguments.

    They come from its own process, since one recorded command may start several scripts.
    """
    argv = next(iter(run.ranks.values())).process.get("argv")
    if not argv:
        return ""
    return short_command([str(word) for word in argv], _MAX_SCRIPT_LENGTH)


def _span_of_attempts(numbers: list[int]) -> str:
    return span_of(numbers, "attempt", MAX_RANGES)


def _merged_result(attempts: Sequence[CheckedAttempt]) -> CheckResult:
    """Return a result with the findings of all attempts, the gravest first."""
    findings: list[Finding] = []
    withheld: list[Finding] = []
    for _, result in attempts:
        findings += result.findings
        withheld += result.withheld
    findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    return replace(attempts[0].verdict, findings=findings, withheld=withheld, shortfall="")
