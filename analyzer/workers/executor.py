"""`Executor` maps a function over ranks: in this process, on local processes or on Dask."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Protocol, Self, TypeVar

from ranktrace._analyzer.workers.progress import with_progress
from ranktrace._tracer.format.errors import TraceError

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_WORTH_A_PROCESS = 1.0  # starting one takes a third of that
_MAX_DEFAULT_PROCESSES = 16  # a login node is shared, and each process needs memory


class _Workers(Protocol):
    """What `ProcessPool` and `DaskCluster` have in common."""

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Generator[Any, None, None]: ...

    def close(self) -> None: ...


class Executor:
    """Starts workers only when there is enough work. Use it in a `with`, which ends them."""

    def __init__(self, jobs: int | None = None, scheduler: str | None = None) -> None:
        """`jobs` is a number of local processes, and `scheduler` the address of a Dask scheduler.

        With neither, the size of the work decides how many local processes do it.
        """
        if jobs is not None and scheduler is not None:
            raise TraceError("--jobs counts local processes, so it does not go with --scheduler")
        self._jobs = jobs
        self._scheduler = scheduler
        self._workers: _Workers | None = None

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        label: str,
        seconds: float,
    ) -> Generator[Result, None, None]:
        """Yield the function's result for each item, in order, computing only a few ahead.

        `seconds` is a rough guess at the CPU time of all items, and `label` names the work in the
        progress bar. The function, the items and the results must be picklable. An exception is
        raised at its item's turn. Name files by `Path`s: a cluster's workers get them as absolute
        paths, and are checked for seeing them. Finish or close one map before the next begins.
        """
        items = list(items)
        workers = self._workers_for(len(items), seconds)
        results = workers.map(function, items) if workers else (function(item) for item in items)
        with closing(results):
            yield from with_progress(results, len(items), label)

    def close(self) -> None:
        """End the local workers, or disconnect from the cluster."""
        workers = self._workers
        self._workers = None
        if workers:
            workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _workers_for(self, item_count: int, seconds: float) -> _Workers | None:
        """Return None if this process should do the work.

        The two kinds of workers are imported late, so that a small command starts sooner.
        """
        if self._scheduler is not None:
            from ranktrace._analyzer.workers.cluster import DaskCluster

            self._workers = self._workers or DaskCluster(self._scheduler)
            return self._workers

        count = min(self._jobs or _default_process_count(seconds), item_count)
        if count < 2:
            return None
        from ranktrace._analyzer.workers.processes import ProcessPool

        if not isinstance(self._workers, ProcessPool):
            self._workers = ProcessPool()
        self._workers.count = count
        return self._workers


def _default_process_count(seconds: float) -> int:
    worthwhile = int(min(seconds / _SECONDS_WORTH_A_PROCESS, _MAX_DEFAULT_PROCESSES))
    return min(usable_cores(), worthwhile)


def usable_cores() -> int:
    """Return how many cores this process may use, which `taskset` or a batch system can limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
