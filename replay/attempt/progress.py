"""Shows how far an attempt has got."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import rich.progress
from rich.console import Console

from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import ReplayStart

# An attempt that is estimated to take longer is announced in a line, also without a terminal.
_ANNOUNCED_SECONDS = 60


class ReplayProgress(Protocol):
    """What `AttemptRunner` tells of its work."""

    def begin(self, plan: ReplayPlan, start: ReplayStart, purpose: str) -> None:
        """An attempt begins. `purpose` is a phrase such as "Repeating"."""

    def reach(self, step: int) -> None:
        """The slowest rank has got to this step."""

    def hide(self) -> None:
        """The terminal is needed for something else."""


class NoProgress:
    """Shows nothing, for the Python API."""

    def begin(self, plan: ReplayPlan, start: ReplayStart, purpose: str) -> None:
        pass

    def reach(self, step: int) -> None:
        pass

    def hide(self) -> None:
        pass


class ReplayProgressBar:
    """Shows a bar on stderr, if that is a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("")
        self._total_steps = 0

    def begin(self, plan: ReplayPlan, start: ReplayStart, purpose: str) -> None:
        description = f"{purpose} {start.describe()}"
        if start.seconds > _ANNOUNCED_SECONDS:
            self._console.print(f"trace: {description}: about {start.describe_duration()}")
        self._total_steps = plan.step + 1
        self._bar.reset(self._task, total=self._total_steps, description=description)
        self._bar.start()

    def reach(self, step: int) -> None:
        self._bar.update(self._task, completed=min(step, self._total_steps))

    def hide(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


@contextmanager
def progress_bar() -> Iterator[ReplayProgressBar]:
    """Give a progress bar, and take it off the terminal afterwards."""
    bar = ReplayProgressBar()
    try:
        yield bar
    finally:
        bar.hide()
