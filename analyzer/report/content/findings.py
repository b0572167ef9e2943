"""Describes the result of a check: its headline, and a card for each finding or for a crash.

A *card* has all that the HTML and Markdown reports show about one problem: the message, the source
around it, and the command that replays it.
"""

from collections import Counter
from typing import NamedTuple

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.report.content.formatting import trace_command, truncated
from ranktrace._analyzer.report.content.replay import ReplaySummary, summarize_replay
from ranktrace._analyzer.report.content.run import describe_exception, has_trained
from ranktrace._analyzer.report.content.source import SourceExcerpt, source_excerpts
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.words import counted, some_of

_MAX_FINDING_CARDS = 100
_MAX_SITES = 6
_MAX_EXCEPTION_MESSAGE_LENGTH = 4000
_WHY_HEADING = "**Why it matters.**"  # begins a paragraph in each rule's manual
_STATUS_SENTENCES = {
    RunStatus.CRASHED: "The run crashed",
    RunStatus.KILLED: "The run was killed",
    RunStatus.RUNNING: "The run is still going",
}


class Headline(NamedTuple):
    """The first line of a report."""

    text: str
    tone: str  # a severity, "clean", or "unsure" where a lack of findings proves little


class FindingCard(NamedTuple):
    """A finding with what a report shows beside it."""

    finding: Finding
    excerpts: list[SourceExcerpt]
    why: str  # the paragraph "Why it matters" of the rule's manual
    replay: str  # the command that replays its step; empty if there is none


class ExceptionCard(NamedTuple):
    """The exception that ended a run, with what a report shows beside it."""

    title: str
    message: str
    step: int
    excerpts: list[SourceExcerpt]
    replay: str  # the command that replays its step; empty if there is none


def describe_tally(result: CheckResult) -> str:
    """Count the findings in words: `2 errors and 1 note`, or `No findings from 47 rules`."""
    parts = []
    for severity, count in Counter(finding.severity for finding in result.findings).items():
        parts.append(counted(count, "note" if severity == Severity.INFO else severity))
    if result.withheld:
        parts.append(counted(len(result.withheld), "withheld finding"))
    if result.findings:
        return some_of(parts, len(parts))
    tally = some_of(parts) or f"No findings from {_describe_applied(result)}"
    return f"{result.shortfall} {tally}".lstrip()


def _describe_applied(result: CheckResult) -> str:
    rules = counted(len(result.applied) - result.experiment_count, "rule")
    if not result.experiment_count:
        return rules
    return f"{rules} and {counted(result.experiment_count, 'experiment')}"


def describe_effect(effect: Finding) -> str:
    """Return a sentence on a finding that is reported as part of the finding that caused it."""
    text = " ".join(part for part in (effect.message, effect.consequence) if part)
    return f"It leads to {effect.rule} in step {effect.step}: {text}"


def is_conclusive(run: Run, result: CheckResult) -> bool:
    """Return whether a lack of findings would show that the run is healthy."""
    is_whole = run.status == RunStatus.COMPLETE and not run.warnings and not result.withheld
    return is_whole and bool(result.applied) and has_trained(run)


def headline(run: Run, result: CheckResult) -> Headline:
    """Return the headline of the report on one attempt."""
    # A replay is stopped on purpose, so its status says nothing.
    if replay := summarize_replay(run):
        return _replay_headline(replay, result)
    text = describe_tally(result)
    if run.status in _STATUS_SENTENCES:
        text = f"{_STATUS_SENTENCES[run.status]}. {text}"
    elif not has_trained(run):
        text = f"The run trained nothing. {text}"
    if run.status == RunStatus.CRASHED:
        return Headline(text, "error")
    if result.findings:
        return Headline(text, result.findings[0].severity)
    return Headline(text, "clean" if is_conclusive(run, result) else "unsure")


def _replay_headline(replay: ReplaySummary, result: CheckResult) -> Headline:
    if replay.fault:
        return Headline(f"{replay.title}, and shows where the fault begins", "error")
    if result.findings:
        return Headline(f"{replay.title}. {describe_tally(result)}", result.findings[0].severity)
    return Headline(replay.title, "unsure" if replay.is_exact else "warning")


def finding_cards(run: Run, result: CheckResult) -> list[FindingCard]:
    """Return a card for each finding. If there are too many, each rule's first still gets one."""
    reasons = {rule.name: _why_it_matters(rule.documentation) for rule in all_rules()}
    cards = []
    rules_shown = set()
    for index, finding in enumerate(result.findings):
        if index >= _MAX_FINDING_CARDS and finding.rule in rules_shown:
            continue
        rules_shown.add(finding.rule)
        excerpts = source_excerpts(run, finding.sites[:_MAX_SITES])
        why = reasons.get(finding.rule, "")
        cards.append(FindingCard(finding, excerpts, why, _replay_command(run, finding.step)))
    return cards


def exception_card(run: Run) -> ExceptionCard | None:
    """Return the card of the first exception on any rank, or None if there was none."""
    if not run.first_exception:
        return None
    rank, exception = run.first_exception
    sites = []
    for depth, frame in enumerate(exception.stack[:_MAX_SITES]):
        sites.append(Site(frame, "raised here" if depth == 0 else "called from"))
    return ExceptionCard(
        title=describe_exception(rank, exception),
        message=truncated(exception.details["message"], _MAX_EXCEPTION_MESSAGE_LENGTH),
        step=exception.step,
        excerpts=source_excerpts(run, sites),
        replay=_replay_command(run, exception.step),
    )


def check_command(run: Run, result: CheckResult) -> str:
    """Return the `trace check` command that gives this result."""
    return trace_command("check", run, *(f"--against={good}" for good in result.against))


def _replay_command(run: Run, step: int) -> str:
    """Return nothing for a run that is itself a replay, or that cannot be replayed."""
    if run.replay_note or run.was_recorded_from_python:
        return ""
    return trace_command("replay", run, "--step", step)


def _why_it_matters(manual: str) -> str:
    paragraph = manual.partition(_WHY_HEADING)[2].partition("\n\n")[0]
    return " ".join(paragraph.split())
