"""The option `--against`, for the commands that judge a run."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ranktrace._cli.options import PATH

if TYPE_CHECKING:
    from ranktrace._analyzer.trace.run import Run

against_option = click.option(
    "--against",
    "good_paths",
    type=PATH,
    metavar="GOOD_RUN",
    multiple=True,
    help="Also report what held in this good run and holds no longer. Can be repeated.",
)


def open_good_runs(paths: Iterable[Path]) -> "list[Run]":
    """For `check(run, config, against=...)`. Warns about what their traces lack."""
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.trace.opening import open_run

    runs = [open_run(path) for path in paths]
    messages = [f"{run.path}: {message}" for run in runs for message in run.warnings]
    terminal.write(terminal.warnings(messages), to_stderr=True)
    return runs
