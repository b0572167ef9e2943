"""Shows how far a replay has got."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ranktrace._replay.fallback import describe_duration, describe_start
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import Start

_WORTH_SAYING_SECONDS = 60


class NoProgress:
    def begin(self, plan: ReplayPlan, start: Start, purpose: str) -> None:
        pass

    def reach(self, step: int) -> None:
        pass

    def hide(self) -> None:
        pass


class Bar:
    """On a terminal. Elsewhere, one line for each attempt that will take long."""

    def __init__(self) -> None:
        self._console = console = Console(stderr=True, highlight=False, markup=False)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self._task, self._total = self._bar.add_task(""), 0

    def begin(self, plan: ReplayPlan, start: Start, purpose: str) -> None:
        description, self._total = f"{purpose} {describe_start(start)}", plan.step + 1
        if start.seconds > _WORTH_SAYING_SECONDS:
            self._console.print(f"trace: {description}: about {describe_duration(start.seconds)}")
        self._bar.reset(self._task, total=self._total, description=description)
        self._bar.start()

    def reach(self, step: int) -> None:
        self._bar.update(self._task, completed=min(step, self._total))

    def hide(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


@contextmanager
def progress_bar() -> Iterator[Bar]:
    bar = Bar()
    try:
        yield bar
    finally:
        bar.hide()
