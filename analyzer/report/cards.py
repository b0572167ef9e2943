"""The top of a report: the headline, the findings, and the exception that ended the run."""

from typing import NamedTuple

from ranktrace._analyzer.check import Verdict
from ranktrace._analyzer.finding import Finding, Site
from ranktrace._analyzer.report.commands import command
from ranktrace._analyzer.report.describe import describe_tally, has_trained, is_conclusive
from ranktrace._analyzer.report.excerpts import Excerpt, excerpts
from ranktrace._analyzer.report.labels import clipped
from ranktrace._analyzer.report.replayed import replayed
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.run import Run, Status

_MOST_FINDINGS = 100
_MOST_SITES = 6
_WHY = "**Why it matters.**"
_ENDINGS = {
    Status.CRASHED: "The run crashed",
    Status.KILLED: "The run was killed",
    Status.RUNNING: "The run is still going",
}


class Headline(NamedTuple):
    text: str
    tone: str  # a severity, "clean", or "unsure" where silence proves little


class Card(NamedTuple):
    finding: Finding
    excerpts: list[Excerpt]
    why: str
    replay: str


class Failure(NamedTuple):
    title: str
    message: str
    step: int
    excerpts: list[Excerpt]
    replay: str


def headline(run: Run, verdict: Verdict) -> Headline:
    text = describe_tally(verdict)
    if replay := replayed(run):  # which is stopped on purpose
        if replay.fault:
            return Headline(f"{replay.title}, and shows where the fault begins", "error")
        tone = "unsure" if replay.is_exact else "warning"
        gravest = next((finding.severity for finding in verdict.findings), tone)
        return Headline(f"{replay.title}. {text}" if verdict.findings else replay.title, gravest)
    if run.status in _ENDINGS:
        text = f"{_ENDINGS[run.status]}. {text}"
    elif not has_trained(run):
        text = f"The run trained nothing. {text}"
    if run.status == Status.CRASHED:
        return Headline(text, "error")
    if verdict.findings:
        return Headline(text, verdict.findings[0].severity)
    return Headline(text, "clean" if is_conclusive(run, verdict) else "unsure")


def cards(run: Run, verdict: Verdict) -> list[Card]:
    """Where there are too many, every rule still shows its first finding."""
    firsts = {finding.rule: i for i, finding in reversed(list(enumerate(verdict.findings)))}
    reasons = {rule.name: _why(rule.documentation) for rule in all_rules()}
    return [
        Card(
            finding,
            excerpts(run, finding.sites[:_MOST_SITES]),
            reasons.get(finding.rule, ""),
            _replay_command(run, finding.step),
        )
        for index, finding in enumerate(verdict.findings)
        if index < _MOST_FINDINGS or firsts[finding.rule] == index
    ]


def failure(run: Run) -> Failure | None:
    if not (first := run.first_exception):
        return None
    rank, exception = first
    frames = exception.stack[:_MOST_SITES]
    sites = [Site(frame, "called from" if i else "raised here") for i, frame in enumerate(frames)]
    return Failure(
        f"Rank {rank.number} raised {exception.subject} in step {exception.step}",
        clipped(exception.details["message"], 4000),
        exception.step,
        excerpts(run, sites),
        _replay_command(run, exception.step),
    )


def check_command(run: Run, verdict: Verdict) -> str:
    return command("check", run, *(f"--against={good}" for good in verdict.against))


def _replay_command(run: Run, step: int) -> str:
    """Empty in the report of a replay, and of a run that cannot be replayed."""
    if run.replay_note or run.was_recorded_from_python:
        return ""
    return command("replay", run, "--step", step)


def _why(documentation: str) -> str:
    return " ".join(documentation.partition(_WHY)[2].partition("\n\n")[0].split())
