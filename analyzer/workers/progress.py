"""Shows a progress bar for `Executor.map`, if stderr is a terminal and the work takes long."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

Result = TypeVar("Result")

_DELAY_SECONDS = 1.0  # so that no bar flashes up for quick work


def with_progress(results: Iterable[Result], total: int, label: str) -> Iterator[Result]:
    """Yield the results, and count them in a bar that disappears at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield from results
        return
    # Imported late, so that a command without a bar starts sooner.
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(label, total=total)
    timer = threading.Timer(_DELAY_SECONDS, bar.start)
    timer.daemon = True
    timer.start()
    try:
        for result in results:
            bar.advance(task)
            yield result
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
