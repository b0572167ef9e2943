"""Runs, one on each line."""

import time
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from ranktrace._analyzer.report.content.formatting import short_command
from ranktrace._analyzer.report.text.terminal import Lines, heading, table
from ranktrace._analyzer.trace.listing import ListedRun
from ranktrace._analyzer.trace.run import RunStatus
from ranktrace._tracer.format.settings import format_size

_LONGEST_COMMAND = 60
_STYLES = {str(RunStatus.COMPLETE): "", "replay": "", str(RunStatus.RUNNING): "cyan"}


def listing_lines(folder: Path, runs: Sequence[ListedRun]) -> Lines:
    if not runs:
        yield Text(f"There is no run in {folder}. `trace record` makes one.")
        return
    titles = heading("run", "started", "ranks", "steps", "status", "size", "command")
    yield from table([titles, *map(_row, runs)], right=[2, 3, 5])


def _row(listed: ListedRun) -> list[str | Text]:
    started = listed.started and time.strftime("%Y-%m-%d %H:%M", time.localtime(listed.started))
    return [
        str(listed.run),
        started or "",
        "" if listed.ranks is None else f"{listed.ranks:,}",
        "" if listed.steps is None else f"{'~' * listed.estimated}{listed.steps:,}",
        Text(listed.status, _STYLES.get(listed.status, "red")),
        format_size(listed.bytes),
        listed.problem or short_command(listed.command or [""], _LONGEST_COMMAND),
    ]
