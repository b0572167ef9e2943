"""Renders the outcome of `trace verify` as text, JSON and JUnit XML, which extend `check`'s."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from ranktrace._analyzer.check.attempts import CheckedAttempt
from ranktrace._analyzer.check.engine import CheckResult, require_conclusive
from ranktrace._analyzer.report.content.attempts import has_findings
from ranktrace._analyzer.report.content.findings import describe_tally
from ranktrace._analyzer.report.content.run import describe_run, describe_script
from ranktrace._analyzer.report.json import Json, check_json
from ranktrace._analyzer.report.junit import junit_xml
from ranktrace._analyzer.report.text.findings import (
    attempt_heading,
    caveat_lines,
    finding_lines,
    findings_lines,
    tally_style,
)
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import counted
from ranktrace._replay.result import ReplayMatch
from ranktrace._replay.verify.findings import ExperimentResult
from ranktrace._tracer.format.errors import TraceError

_MATCH_PHRASES = {
    ReplayMatch.EXACT: "which replayed bit for bit",
    ReplayMatch.CLOSE: "which replayed within rounding",
    ReplayMatch.DIFFERENT: "which did not replay as it was recorded",
}


@dataclass(frozen=True)
class VerifyOutcome:
    """What `trace verify` has found."""

    attempts: Sequence[CheckedAttempt]  # the one that was replayed comes first
    experiments: Sequence[ExperimentResult]
    step: int | None  # that was replayed
    match: ReplayMatch | None
    notes: Sequence[str]
    failure: str | None  # why the job or its replay did not get far enough, as a clause
    is_kept: bool = True  # the run's folder is still there when the user reads the answer


@dataclass(frozen=True)
class VerifyAnswer:
    """The outcome in each format. All are rendered at once, since the run may be temporary."""

    has_alarms: bool
    doubt: str | None  # why a lack of alarms proves nothing, as a clause
    json: Json
    junit: str
    lines: list[Text]


def render_answer(outcome: VerifyOutcome) -> VerifyAnswer:
    """Return the outcome in each format."""
    attempts = outcome.attempts
    doubt = outcome.failure or _why_nothing_was_examined(outcome)
    try:
        require_conclusive(attempts)
    except TraceError as error:
        doubt = doubt or str(error)
    return VerifyAnswer(
        has_alarms=any(result.alarms for _, result in attempts),
        doubt=doubt,
        json=_json(outcome),
        junit=junit_xml(attempts, "verify", outcome.failure),
        lines=list(_lines(outcome)),
    )


def _why_nothing_was_examined(outcome: VerifyOutcome) -> str | None:
    """A skipped experiment is usual, but an answer that rests on none is no verification."""
    verdict = outcome.attempts[0].verdict
    if not verdict.applied:
        return "no rule or experiment could be applied"
    has_failed = any(result.traceback for result in outcome.experiments)
    if has_failed and not verdict.experiment_count:
        return "the experiments failed"
    return None


def _json(outcome: VerifyOutcome) -> Json:
    experiments = []
    for result in outcome.experiments:
        experiments.append(
            {
                "name": result.experiment.name,
                "group": result.experiment.group,
                "step": result.step,
                "skipped": result.skip_reason,
                "seconds": max(each.seconds for each in result.outcomes.values()),
                "traceback": result.traceback,
            }
        )
    return check_json(outcome.attempts) | {
        "step": outcome.step,
        "match": str(outcome.match) if outcome.match else None,
        "experiments": experiments,
        "notes": _notes(outcome),
        "failure": outcome.failure,
    }


def _notes(outcome: VerifyOutcome) -> list[str]:
    notes = list(outcome.notes)
    for result in outcome.experiments:
        notes += result.notes
    return list(dict.fromkeys(notes))


def _lines(outcome: VerifyOutcome) -> Lines:
    replayed, *others = outcome.attempts
    for attempt in others:
        if has_findings(attempt.verdict):
            yield attempt_heading(attempt.run)
            yield from _findings_lines(outcome, attempt)
            yield Text(f"{describe_tally(attempt.verdict)} in attempt {attempt.run.attempt}.")
            yield from caveat_lines(*attempt)
            yield Text()
    if others:
        yield attempt_heading(replayed.run)
    yield from _findings_lines(outcome, replayed)
    yield _tally_line(outcome)
    yield from caveat_lines(*replayed)
    yield from _experiments_lines(outcome, replayed.verdict)


def _findings_lines(outcome: VerifyOutcome, attempt: CheckedAttempt) -> Lines:
    run, result = attempt
    experiments = {each.experiment.name for each in outcome.experiments}
    for finding in result.findings:
        # `trace replay` needs the run, and would not repeat an experiment.
        if outcome.is_kept and finding.rule not in experiments:
            yield from findings_lines(run, [finding])
        else:
            yield from finding_lines(run, finding)
            yield Text()


def _tally_line(outcome: VerifyOutcome) -> Text:
    run, result = outcome.attempts[0]
    if outcome.is_kept:
        where = f"{run.path} ({describe_run(run)})"
    else:
        steps = counted(run.step_count, "step")
        where = f"{steps} of {describe_script(run)}, on {counted(len(run.ranks), 'rank')}"
    style = "bold" if outcome.failure and not result.findings else tally_style(run, result)
    return Text.assemble((describe_tally(result), style), f" in {where}.")


def _experiments_lines(outcome: VerifyOutcome, result: CheckResult) -> Lines:
    """Yield which experiments ran, and always which did not and why."""
    names = [each.experiment.name for each in outcome.experiments]
    ran = [name for name in names if name in result.applied]
    if ran and outcome.match:
        step = f"step {outcome.step}, {_MATCH_PHRASES[outcome.match]}"
        yield from paragraph(f"Experimented on {step}: {', '.join(ran)}.")
    elif ran:
        yield from paragraph(f"Experimented on a part of the step: {', '.join(ran)}.")
    elif names:
        yield Text("No experiment ran.", "bold")
    for note in _notes(outcome):
        yield from paragraph(note, style="dim")
    for reason, rules in result.skipped_by_reason.items():
        if skipped := [name for name in rules if name in names]:
            yield from paragraph(f"Skipped, as {reason}: {', '.join(skipped)}.", style="dim")
    skipped_rules = sum(each.rule not in names for each in result.skipped)
    applied_rules = len(result.applied) - len(ran)
    if applied_rules or skipped_rules:
        counts = f"{counted(applied_rules, 'rule')} and skipped {skipped_rules}"
        yield Text(f"Applied {counts}; --format json lists them.", "dim")
