"""Renders `trace list`: a table with one run on each line."""

import time
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from ranktrace._analyzer.report.content.formatting import short_command
from ranktrace._analyzer.report.text.terminal import Lines, heading, table
from ranktrace._analyzer.trace.listing import ListedRun
from ranktrace._analyzer.trace.run import RunStatus
from ranktrace._tracer.format.settings import format_size

_MAX_COMMAND_LENGTH = 60
_STATUS_STYLES = {str(RunStatus.COMPLETE): "", "replay": "", str(RunStatus.RUNNING): "cyan"}
_BAD_STATUS_STYLE = "red"


def listing_lines(folder: Path, runs: Sequence[ListedRun]) -> Lines:
    """Yield the table of the runs in `folder`."""
    if not runs:
        yield Text(f"There is no run in {folder}. `trace record` makes one.")
        return
    titles = heading("run", "started", "ranks", "steps", "status", "size", "command")
    yield from table([titles, *map(_row, runs)], right=[2, 3, 5])


def _row(listed: ListedRun) -> list[str | Text]:
    started = ""
    if listed.started:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(listed.started))
    steps = ""
    if listed.steps is not None:
        steps = f"~{listed.steps:,}" if listed.estimated else f"{listed.steps:,}"
    return [
        str(listed.run),
        started,
        "" if listed.ranks is None else f"{listed.ranks:,}",
        steps,
        Text(listed.status, _STATUS_STYLES.get(listed.status, _BAD_STATUS_STYLE)),
        format_size(listed.bytes),
        listed.problem or short_command(listed.command or [""], _MAX_COMMAND_LENGTH),
    ]
