"""The top of a report: the headline, the findings, and the exception that ended the run."""

from typing import NamedTuple

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.describe import describe_tally, has_trained, is_conclusive
from ranktrace._analyzer.report.content.formatting import truncated
from ranktrace._analyzer.report.content.source import SourceExcerpt, source_excerpts
from ranktrace._analyzer.report.replayed import summarize_replay
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.sites import Site

_MOST_FINDINGS = 100
_MOST_SITES = 6
_WHY = "**Why it matters.**"
_ENDINGS = {
    RunStatus.CRASHED: "The run crashed",
    RunStatus.KILLED: "The run was killed",
    RunStatus.RUNNING: "The run is still going",
}


class Headline(NamedTuple):
    text: str
    tone: str  # a severity, "clean", or "unsure" where silence proves little


class FindingCard(NamedTuple):
    finding: Finding
    excerpts: list[SourceExcerpt]
    why: str
    replay: str


class ExceptionCard(NamedTuple):
    title: str
    message: str
    step: int
    excerpts: list[SourceExcerpt]
    replay: str


def headline(run: Run, verdict: CheckResult) -> Headline:
    text = describe_tally(verdict)
    if replay := summarize_replay(run):  # which is stopped on purpose
        if replay.fault:
            return Headline(f"{replay.title}, and shows where the fault begins", "error")
        tone = "unsure" if replay.is_exact else "warning"
        gravest = next((finding.severity for finding in verdict.findings), tone)
        return Headline(f"{replay.title}. {text}" if verdict.findings else replay.title, gravest)
    if run.status in _ENDINGS:
        text = f"{_ENDINGS[run.status]}. {text}"
    elif not has_trained(run):
        text = f"The run trained nothing. {text}"
    if run.status == RunStatus.CRASHED:
        return Headline(text, "error")
    if verdict.findings:
        return Headline(text, verdict.findings[0].severity)
    return Headline(text, "clean" if is_conclusive(run, verdict) else "unsure")


def finding_cards(run: Run, verdict: CheckResult) -> list[FindingCard]:
    """Where there are too many, every rule still shows its first finding."""
    firsts = {finding.rule: i for i, finding in reversed(list(enumerate(verdict.findings)))}
    reasons = {rule.name: _why(rule.documentation) for rule in all_rules()}
    return [
        FindingCard(
            finding,
            source_excerpts(run, finding.sites[:_MOST_SITES]),
            reasons.get(finding.rule, ""),
            _replay_command(run, finding.step),
        )
        for index, finding in enumerate(verdict.findings)
        if index < _MOST_FINDINGS or firsts[finding.rule] == index
    ]


def exception_card(run: Run) -> ExceptionCard | None:
    if not (first := run.first_exception):
        return None
    rank, exception = first
    frames = exception.stack[:_MOST_SITES]
    sites = [Site(frame, "called from" if i else "raised here") for i, frame in enumerate(frames)]
    return ExceptionCard(
        f"Rank {rank.number} raised {exception.subject} in step {exception.step}",
        truncated(exception.details["message"], 4000),
        exception.step,
        source_excerpts(run, sites),
        _replay_command(run, exception.step),
    )


def check_command(run: Run, verdict: CheckResult) -> str:
    return trace_command("check", run, *(f"--against={good}" for good in verdict.against))


def _replay_command(run: Run, step: int) -> str:
    """Empty in the report of a replay, and of a run that cannot be replayed."""
    if run.replay_note or run.was_recorded_from_python:
        return ""
    return trace_command("replay", run, "--step", step)


def _why(documentation: str) -> str:
    return " ".join(documentation.partition(_WHY)[2].partition("\n\n")[0].split())
