"""Prints a command's answer in the format that was asked for."""

from collections.abc import Callable, Iterable

import click
from rich.text import Text

from analyzer.report.json import Json, strict
from analyzer.report.text import terminal
from analyzer.run import Run


def warn_about(*runs: Run) -> None:
    messages = dict.fromkeys(message for run in runs for message in run.warnings)
    terminal.write(terminal.warnings(messages), to_stderr=True)


def answer(output_format: str, as_json: Callable[[], Json], as_text: Iterable[Text]) -> None:
    if output_format == "json":
        click.echo(strict(as_json()))
    else:
        terminal.write(as_text)
