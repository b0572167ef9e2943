"""A replay's result as text and as JSON."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from analyzer.finding import Finding
from analyzer.report.describe import describe_compared, describe_divergence
from analyzer.report.json import Json, divergence_json, finding_json
from analyzer.report.text.comparison import divergence_lines
from analyzer.report.text.events import step_lines
from analyzer.report.text.findings import finding_lines
from analyzer.report.text.terminal import Lines, paragraph
from analyzer.words import some_of, span_of_ranks

from .plan import Plan
from .result import METHOD, Result
from .verdict import Match


@contextmanager
def progress_bar(plan: Plan) -> Iterator[Callable[[int], None]]:
    """On a terminal only."""
    console = Console(stderr=True)
    columns = (TextColumn("Replaying"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=plan.step + 1)
        yield lambda updates: bar.update(task, completed=min(updates, plan.step + 1))


def launch_lines(plan: Plan) -> Lines:
    """All that decides what a foreign trace would run."""
    launch = plan.launch
    yield Text(f"{plan.run.path} was not recorded by you on this machine. Replaying it runs:")
    yield Text(f"  cd {shlex.quote(launch.cwd)}")
    for name, value in launch.environment.items():
        if os.environ.get(name) != value:
            yield Text(f"  export {shlex.quote(f'{name}={value}')}")
    yield Text(f"  {shlex.join(launch.command)}", "bold")


def result_json(result: Result, findings: Sequence[Finding]) -> Json:
    run, comparison = result.plan.run, result.verdict.comparison
    first = comparison.first
    return {
        "step": result.plan.step,
        "exact": result.verdict.match == Match.EXACT,
        "match": str(result.verdict.match),
        "method": METHOD,
        "fault": None,
        "ranks": list(result.plan.targets),
        "first": first and divergence_json(run, comparison, first),
        "compared": dict(comparison.compared),
        "findings": [finding_json(run, finding) for finding in findings],
        "notes": _notes(result),
    }


def result_lines(result: Result, findings: Sequence[Finding]) -> Lines:
    plan, comparison = result.plan, result.verdict.comparison
    ranks = span_of_ranks(plan.targets)
    if first := comparison.first:
        how = (
            "closely, but not bit for bit" if result.verdict.match == Match.CLOSE else "differently"
        )
        yield Text(f"Step {plan.step} replayed {how}", "bold red")
        yield Text(f"The replay leaves the recording in step {first.step}, on rank {first.rank}.")
        yield from divergence_lines(plan.run, comparison, first)
    else:
        yield from step_lines(plan.run, [plan.run.ranks[rank] for rank in plan.targets], plan.step)
        for finding in findings:
            yield Text()
            yield from finding_lines(plan.run, finding)
        yield Text()
        yield Text(f"Step {plan.step} replayed exactly on {ranks}.", "bold green")
    for note in _notes(result):
        yield from paragraph(note)
    if result.rerun.shortfall and first:
        yield Text("Its last output:")
        yield from (Text(f"  {line}", "dim") for line in result.rerun.last_output)
    compared = describe_compared(comparison) or "its calls"
    method = f"Ran the command again from the start, in {result.rerun.seconds:.1f} s"
    yield from paragraph(f"{method}, and compared {compared}.", style="dim")


def _notes(result: Result) -> list[str]:
    verdict, notes = result.verdict, list(result.rerun.caveats)
    if result.changed_sources:
        notes.append(f"Changed since the recording: {some_of(result.changed_sources, 5)}.")
    if result.rerun.shortfall and verdict.match != Match.EXACT:
        notes.append(f"The replay fell short of the step's end: {result.rerun.shortfall}.")
    elif verdict.match != Match.EXACT and not result.changed_sources:
        notes.append(
            "The recorded source files are unchanged. Other causes are changed data or libraries, "
            "a seed from the clock, a checkpoint that the script resumes from, and "
            "nondeterministic kernels."
        )
    if verdict.match == Match.EXACT and verdict.incidental:
        first = verdict.incidental[0]
        what = describe_divergence(verdict.comparison, first)
        notes.append(f"In step {first.step}, {what}. It changed no weight, gradient or output.")
    return notes
