"""Prints a command's answer in the format that was asked for."""

from collections.abc import Callable, Iterable

import click
from rich.text import Text

from analyzer.rank import Rank
from analyzer.report.json import Json, strict
from analyzer.report.text import terminal
from analyzer.run import Run
from analyzer.stored import stored
from analyzer.words import span_of


def warn_about(*runs: Run) -> None:
    messages = dict.fromkeys(message for run in runs for message in run.warnings)
    terminal.write(terminal.warnings(messages), to_stderr=True)


def warn_about_dropped_detail(ranks: Iterable[Rank]) -> None:
    if steps := {step for rank in ranks for step in stored(rank).dropped_detail}:
        message = f"single tensors of {span_of(steps, 'step', 6)} were dropped; see --max-size"
        terminal.write(terminal.warnings([message]), to_stderr=True)


def answer(output_format: str, as_json: Callable[[], Json], as_text: Iterable[Text]) -> None:
    if output_format == "json":
        click.echo(strict(as_json()))
    else:
        terminal.write(as_text)
