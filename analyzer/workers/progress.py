"""A progress bar on stderr, if that is a terminal and the work turns out to be long."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

Result = TypeVar("Result")

_PATIENCE_SECONDS = 1.0


def with_progress(results: Iterable[Result], total: int, label: str) -> Iterator[Result]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from results
        return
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
    appearance = threading.Timer(_PATIENCE_SECONDS, bar.start)
    appearance.daemon = True
    appearance.start()
    try:
        for result in results:
            bar.advance(task)
            yield result
    finally:
        appearance.cancel()
        appearance.join()
        if bar.live.is_started:
            bar.stop()
