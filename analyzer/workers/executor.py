"""Does per-rank work in this process, on local processes or on a Dask cluster."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Protocol, Self, TypeVar

from ranktrace._analyzer.workers.progress import with_progress
from ranktrace._tracer.format.errors import TraceError

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_WORTH_A_PROCESS = 1.0  # starting one takes a third of that
_MOST_PROCESSES = 16  # unless asked for more: a login node is shared, and each needs memory


class _Workers(Protocol):
    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Generator[Any, None, None]: ...

    def close(self) -> None: ...


class Executor:
    """Starts nothing until there is work. Use it in a `with`, which ends what it started."""

    def __init__(self, jobs: int | None = None, scheduler: str | None = None) -> None:
        """With neither, the size of the work decides how many local processes do it."""
        if jobs is not None and scheduler is not None:
            raise TraceError("--jobs counts local processes, so it does not go with --scheduler")
        self._jobs, self._scheduler = jobs, scheduler
        self._workers: _Workers | None = None

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        label: str,
        seconds: float,
    ) -> Generator[Result, None, None]:
        """Results in the order of `items`, of which only a few are computed ahead.

        `seconds` is a rough guess at the CPU time of all of it, and `label` names it in the
        progress bar. The function, the items and the results must be picklable. An exception is
        raised at its item's turn. Name files by `Path`s: a cluster's workers get them as absolute
        paths, and are checked for seeing them. Finish or close one map before the next begins.
        """
        items = list(items)
        workers = self._workers_for(len(items), seconds)
        results = workers.map(function, items) if workers else (function(each) for each in items)
        with closing(results):
            yield from with_progress(results, len(items), label)

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _workers_for(self, items: int, seconds: float) -> _Workers | None:
        if self._scheduler is not None:
            from ranktrace._analyzer.workers.cluster import Cluster

            self._workers = self._workers or Cluster(self._scheduler)
            return self._workers
        worthwhile = math.floor(min(seconds / _SECONDS_WORTH_A_PROCESS, _MOST_PROCESSES))
        count = min(self._jobs or min(usable_cores(), worthwhile), items)
        if count < 2:
            return None
        from ranktrace._analyzer.workers.processes import Processes

        if not isinstance(self._workers, Processes):
            self._workers = Processes()
        self._workers.count = count
        return self._workers


def usable_cores() -> int:
    """Those that `taskset` or a batch system has left us."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
