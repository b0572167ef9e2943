"""The result of `--edited` as text and as JSON."""

from collections.abc import Iterator

from rich.text import Text

from ranktrace._analyzer.report.json import Json, finding_json
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import some_of, span_of
from ranktrace._replay.edited import Trial
from ranktrace._replay.render import last_output_lines


def trial_json(trial: Trial) -> Json:
    recorded, start = trial.plan.run, trial.attempt.start
    return {
        "step": trial.plan.step,
        "exact": False,
        "match": "different",
        "method": start.method,
        "from_step": start.step,
        "fault": None,
        "fixed": trial.is_fixed,
        "findings": [finding_json(recorded, each) for each in trial.findings],
        "remaining": [finding_json(trial.run, each) for each in trial.remaining],
        "new": [finding_json(trial.run, each) for each in trial.new],
        "output": trial.output and str(trial.output),
        "notes": list(_notes(trial)),
    }


def trial_lines(trial: Trial) -> Lines:
    first = trial.attempt.start.step
    rules = some_of(list(dict.fromkeys(each.rule for each in trial.remaining or trial.findings)), 3)
    for finding in (*trial.remaining, *trial.new):
        yield from finding_lines(trial.run, finding)
        yield Text()
    if trial.is_fixed:
        others = ", but there is something new" if trial.new else ""
        yield Text(f"With the edit, {rules} is gone{others}.", "bold green")
    elif trial.remaining:
        yield Text(f"With the edit, {rules} is still there.", "bold red")
    else:
        yield Text(f"The edited script did not get far enough: {trial.failure}.", "bold red")
    if trial.failure:
        yield from last_output_lines(trial.attempt)
    for note in _notes(trial):
        yield from paragraph(note)
    origin = f"the recorded state before step {first}" if first else "its start"
    steps = span_of(range(first, max(trial.run.step_count, first + 1)), "step")
    yield from paragraph(f"Ran the edited script from {origin}, and checked {steps}.", style="dim")


def _notes(trial: Trial) -> Iterator[str]:
    yield from trial.attempt.ending.caveats
    yield from trial.notes
