"""Prints a command's answer in the format that was asked for."""

from collections.abc import Callable, Iterable, Iterator

import click
from rich.text import Text

from ranktrace._analyzer.report.content.run import last_positions_table
from ranktrace._analyzer.report.json import Json, dump_json
from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.stored import steps_without_detail
from ranktrace._analyzer.words import span_of

_MOST_PLACES = 8


def warn_about(*runs: Run, lists_ranks: bool = False) -> None:
    """`lists_ranks` if the answer itself says where each rank stopped."""
    messages = [message for run in runs for message in run.warnings]
    messages += [message for run in runs if not lists_ranks for message in _killed_ranks(run)]
    terminal.write(terminal.warnings(dict.fromkeys(messages)), to_stderr=True)


def _killed_ranks(run: Run) -> Iterator[str]:
    if run.status not in (RunStatus.KILLED, RunStatus.CRASHED) or run.replay_note:
        return
    if all(rank.exit or rank.exception for rank in run.ranks.values()):
        return
    for ranks, step, what, line in last_positions_table(run).rows[:_MOST_PLACES]:
        yield f"{ranks} stopped in step {step}, {what}" + (f" ({line})" if line else "")


def warn_about_dropped_detail(ranks: Iterable[Rank]) -> None:
    if steps := {step for rank in ranks for step in steps_without_detail(rank)}:
        message = f"single tensors of {span_of(steps, 'step', 6)} were dropped; see --max-size"
        terminal.write(terminal.warnings([message]), to_stderr=True)


def print_answer(output_format: str, as_json: Callable[[], Json], as_text: Iterable[Text]) -> None:
    if output_format == "json":
        click.echo(dump_json(as_json()))
    else:
        terminal.write(as_text)
