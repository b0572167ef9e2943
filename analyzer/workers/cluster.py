"""Runs the tasks of an `Executor` on a Dask cluster, for `--scheduler`.

Dask repeats the tasks of a worker that it loses. Every other failure becomes a one-line message.
"""

import logging
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from ranktrace._analyzer.workers.cluster_tasks import FileSizes, pickle_task, release
from ranktrace._analyzer.workers.tasks import result_of
from ranktrace._tracer.format.errors import TraceError

# How long to wait for the scheduler, and for a first worker. Dask's `ranktrace.timeout` sets it.
_DEFAULT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 1  # between checks that the cluster still has workers
_TASKS_PER_THREAD = 4  # are submitted at a time, which bounds the memory of waiting results
_MIN_TASKS_SUBMITTED = 32  # so that a cluster that grows with its load sees some


class DaskCluster:
    """A connection to a Dask scheduler."""

    def __init__(self, address: str) -> None:
        try:
            import dask
            import distributed
        except ImportError as error:
            raise TraceError("--scheduler needs Dask: pip install 'ranktrace[dask]'") from error
        if not address.strip():
            raise TraceError("--scheduler needs an address, such as tcp://head-node:8786")
        self._address = address
        self._distributed = distributed
        self._timeout = float(dask.config.get("ranktrace.timeout", _DEFAULT_TIMEOUT_SECONDS))
        try:
            with _dask_silenced():
                self._client: Any = distributed.Client(  # type: ignore[no-untyped-call]
                    address, timeout=self._timeout, set_as_default=False, name="ranktrace"
                )
        except ValueError as error:
            raise TraceError(f"{address} is not a Dask scheduler's address: {error}") from error
        except (OSError, RuntimeError) as error:
            raise TraceError(f"no Dask scheduler answers at {address}") from error

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Generator[Any, None, None]:
        """Yield the function's result for each item, in order."""
        entry_point = _worker_entry_point()
        futures: deque[Any] = deque()  # of the items from `index` on
        window = 0
        try:
            for index in range(len(items)):
                with self._translating_errors():
                    if index % _MIN_TASKS_SUBMITTED == 0:  # the cluster may have grown
                        window = max(_TASKS_PER_THREAD * self._thread_count(), _MIN_TASKS_SUBMITTED)
                    for item in items[index + len(futures) : index + window]:
                        task, files = pickle_task(function, item)
                        future = self._client.submit(
                            entry_point, release(), task, files, pure=False
                        )
                        futures.append(future)
                    outcome = self._wait_for(futures[0])
                    futures.popleft().release()
                if isinstance(outcome, str):
                    raise TraceError(outcome)
                yield result_of(outcome)
        finally:
            for future in futures:
                future.release()

    def close(self) -> None:
        """Disconnect from the scheduler."""
        with _dask_silenced(), suppress(OSError):
            self._client.close(timeout=self._timeout)

    def _thread_count(self) -> int:
        return sum(self._client.nthreads().values())

    def _wait_for(self, future: Any) -> bytes | str:
        """Return a task's outcome, however long it takes, unless the cluster has no workers."""
        workers_last_seen = time.monotonic()
        while True:
            with suppress(TimeoutError):
                outcome: bytes | str = future.result(timeout=min(self._timeout, _POLL_SECONDS))
                return outcome
            if self._thread_count():
                workers_last_seen = time.monotonic()
            elif time.monotonic() - workers_last_seen > self._timeout:
                raise TraceError(
                    f"the Dask scheduler at {self._address} has no workers; "
                    f"start some with: dask worker {self._address}"
                )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn the loss of workers or of the scheduler into a `TraceError`."""
        try:
            with _dask_silenced():
                yield
        except self._distributed.KilledWorker as error:
            raise TraceError(
                "several Dask workers died of one task, as when memory runs out; "
                "see their logs, and their --memory-limit"
            ) from error
        except Exception as error:
            is_lost = isinstance(error, OSError | CancelledError)
            if is_lost or self._client.status != "running":
                raise TraceError(f"lost the Dask scheduler at {self._address}") from error
            raise


@contextmanager
def _dask_silenced() -> Iterator[None]:
    """Keep Dask from logging tracebacks for what we report in one line."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        logger.setLevel(level)


def _worker_entry_point() -> Callable[[str, bytes, FileSizes], bytes | str]:
    """Return the function that Dask runs. It gives a task's outcome, or a message that refuses it.

    Dask pickles a nested function by value, so it also runs where ranktrace is missing. Its name is
    what Dask's dashboard calls the tasks.
    """

    def ranktrace(wanted: str, task: bytes, files: FileSizes) -> bytes | str:
        import socket

        worker = f"the Dask worker on {socket.gethostname()}"
        try:
            from ranktrace._analyzer.workers import cluster_tasks, tasks
        except ImportError as error:
            return f"{worker} needs ranktrace {wanted}: {error}"
        if cluster_tasks.release() != wanted:
            return f"{worker} has ranktrace {cluster_tasks.release()}, and this is {wanted}"
        unseen = cluster_tasks.first_unseen_file(files)
        if unseen is not None:
            return f"{worker} cannot see {unseen}; put the run on a filesystem that all share"
        outcome: bytes = tasks.perform(task)
        return outcome

    return ranktrace
