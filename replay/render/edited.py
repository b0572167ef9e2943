"""The result of `--edited` as text and as JSON."""

from rich.text import Text

from ranktrace._analyzer.report.json import Json, finding_json
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import some_of, span_of
from ranktrace._replay.edited import EditDetails
from ranktrace._replay.render.common import outcome_json
from ranktrace._replay.render.recorded import last_output_lines
from ranktrace._replay.result import ReplayResult


def edited_json(result: ReplayResult[EditDetails]) -> Json:
    """Return the answer of `trace replay --edited --format json`."""
    details = result.details
    return outcome_json(result) | {
        "from_step": details.attempt.start.step,
        "fault": None,
        "fixed": details.is_fixed,
        "findings": [finding_json(details.plan.run, each) for each in details.findings],
        "remaining": [finding_json(details.run, each) for each in details.remaining],
        "new": [finding_json(details.run, each) for each in details.new],
        "output": str(details.output) if details.output else None,
        "notes": _notes(details),
    }


def edited_lines(result: ReplayResult[EditDetails]) -> Lines:
    """Show the edited script's findings, the verdict, and the steps that were checked."""
    details = result.details
    for finding in (*details.remaining, *details.new):
        yield from finding_lines(details.run, finding)
        yield Text()
    yield _verdict_line(details)
    if details.failure:
        yield from last_output_lines(details.attempt)
    for note in _notes(details):
        yield from paragraph(note)
    first = details.attempt.start.step
    origin = f"the recorded state before step {first}" if first else "its start"
    steps = span_of(range(first, max(details.run.step_count, first + 1)), "step")
    yield from paragraph(f"Ran the edited script from {origin}, and checked {steps}.", style="dim")


def _verdict_line(details: EditDetails) -> Text:
    names = dict.fromkeys(finding.rule for finding in details.remaining or details.findings)
    rules = some_of(list(names), 3)
    if details.is_fixed:
        others = ", but there is something new" if details.new else ""
        return Text(f"With the edit, {rules} is gone{others}.", "bold green")
    if details.remaining:
        return Text(f"With the edit, {rules} is still there.", "bold red")
    if details.missing and not details.failure:
        missing = some_of(details.missing, 3)
        text = f"The edit cannot be judged: {missing} does not come again without it either."
        return Text(text, "bold red")
    return Text(f"The edited script did not get far enough: {details.failure}.", "bold red")


def _notes(details: EditDetails) -> list[str]:
    return [*details.attempt.outcome.caveats, *details.notes]
