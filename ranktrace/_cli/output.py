"""Prints a command's answer on stdout, and its warnings about the trace on stderr."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click
from rich.text import Text

from ranktrace._analyzer.check.attempts import CheckedAttempt, attempt_warnings
from ranktrace._analyzer.report.content.run import (
    describe_steps_without_detail,
    last_positions_table,
)
from ranktrace._analyzer.report.json import Json, dump_json
from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus

_MAX_KILLED_RANK_WARNINGS = 8


def print_answer(output_format: str, as_json: Callable[[], Json], as_text: Iterable[Text]) -> None:
    """Print the answer in the format that the user asked for. The other is never computed."""
    if output_format == "json":
        click.echo(dump_json(as_json()))
    else:
        terminal.write(as_text)


def warn(messages: Iterable[str]) -> None:
    """Print each message as a warning."""
    terminal.write(terminal.warnings(messages), to_stderr=True)


def warn_about(*runs: Run, lists_ranks: bool = False) -> None:
    """Warn about what the runs' traces lack, and about ranks that were killed.

    Pass `lists_ranks` if the answer itself says where each rank stopped.
    """
    messages = []
    for run in runs:
        messages += run.warnings
    if not lists_ranks:
        for run in runs:
            messages += _killed_rank_warnings(run)
    warn(dict.fromkeys(messages))


def warn_about_attempts(attempts: Sequence[CheckedAttempt]) -> None:
    """Print the warnings of a command that covers all attempts of a run."""
    if len(attempts) == 1:
        warn_about(attempts[0].run)
    else:
        warn(attempt_warnings(attempts))


def warn_about_dropped_detail(ranks: Iterable[Rank]) -> None:
    """Warn if --max-size has cost these ranks the fingerprints of single tensors."""
    if steps := describe_steps_without_detail(ranks):
        warn([f"single tensors of {steps} were dropped; see --max-size"])


def open_good_runs(paths: Iterable[Path]) -> list[Run]:
    """Open the runs that --against names, and warn about what their traces lack."""
    runs = [open_run(path) for path in paths]
    for run in runs:
        warn(f"{run.path}: {message}" for message in run.warnings)
    return runs


def _killed_rank_warnings(run: Run) -> list[str]:
    """Return where the ranks stopped, if any of them ended without an exit or an exception."""
    if run.status not in (RunStatus.KILLED, RunStatus.CRASHED) or run.replay_note:
        return []
    if all(rank.exit or rank.exception for rank in run.ranks.values()):
        return []
    messages = []
    for ranks, step, position, line in last_positions_table(run).rows[:_MAX_KILLED_RANK_WARNINGS]:
        message = f"{ranks} stopped in step {step}, {position}"
        messages.append(f"{message} ({line})" if line else message)
    return messages
