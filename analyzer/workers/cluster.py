"""The workers of a Dask cluster, which repeats the tasks of one that it loses."""

import logging
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from ranktrace._analyzer.workers.cluster_tasks import Files, packed, release
from ranktrace._analyzer.workers.tasks import result_of
from ranktrace._tracer.format.errors import TraceError

_PATIENCE_SECONDS = 10  # for the scheduler, and for a first worker; Dask's `ranktrace.timeout`
_AHEAD = 4  # tasks for each of the cluster's threads
_FEWEST_AHEAD = 32  # so that a cluster that grows with its load sees some


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import dask
            import distributed
        except ImportError as error:
            raise TraceError("--scheduler needs Dask: pip install 'ranktrace[dask]'") from error
        if not address.strip():
            raise TraceError("--scheduler needs an address, such as tcp://head-node:8786")
        self._address, self._dask = address, distributed
        self._patience = float(dask.config.get("ranktrace.timeout", _PATIENCE_SECONDS))
        try:
            with _quiet():
                self._client: Any = self._dask.Client(  # type: ignore[no-untyped-call]
                    address, timeout=self._patience, set_as_default=False, name="ranktrace"
                )
        except ValueError as error:
            raise TraceError(f"{address} is not a Dask scheduler's address: {error}") from error
        except (OSError, RuntimeError) as error:
            raise TraceError(f"no Dask scheduler answers at {address}") from error

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Generator[Any, None, None]:
        visit, futures = _visitor(), deque[Any]()
        ahead = 0
        try:
            for turn in range(len(items)):
                with self._minding_losses():
                    if turn % _FEWEST_AHEAD == 0:
                        ahead = max(_AHEAD * self._threads(), _FEWEST_AHEAD)
                    for item in items[turn + len(futures) : turn + ahead]:
                        work = (release(), *packed(function, item))
                        futures.append(self._client.submit(visit, *work, pure=False))
                    outcome = self._outcome(futures[0])
                    futures.popleft().release()
                if isinstance(outcome, str):
                    raise TraceError(outcome)
                yield result_of(outcome)
        finally:
            for future in futures:
                future.release()

    def close(self) -> None:
        with _quiet(), suppress(OSError):
            self._client.close(timeout=self._patience)

    def _threads(self) -> int:
        return sum(self._client.nthreads().values())

    def _outcome(self, future: Any) -> bytes | str:
        last_seen = time.monotonic()
        while True:
            with suppress(TimeoutError):
                outcome: bytes | str = future.result(timeout=min(self._patience, 1))
                return outcome
            if self._threads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > self._patience:
                raise TraceError(
                    f"the Dask scheduler at {self._address} has no workers; "
                    f"start some with: dask worker {self._address}"
                )

    @contextmanager
    def _minding_losses(self) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except self._dask.KilledWorker as error:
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
def _quiet() -> Iterator[None]:
    """Dask logs tracebacks for what we report in one line."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        logger.setLevel(level)


def _visitor() -> Callable[[str, bytes, Files], bytes | str]:
    """A nested function travels by value, so it also runs where ranktrace is missing."""

    def ranktrace(wanted: str, task: bytes, files: Files) -> bytes | str:
        import socket

        worker = f"the Dask worker on {socket.gethostname()}"
        try:
            from ranktrace._analyzer.workers import cluster_tasks, tasks
        except ImportError as error:
            return f"{worker} needs ranktrace {wanted}: {error}"
        if cluster_tasks.release() != wanted:
            return f"{worker} has ranktrace {cluster_tasks.release()}, and this is {wanted}"
        if name := cluster_tasks.unseen(files):
            return f"{worker} cannot see {name}; put the run on a filesystem that all share"
        outcome: bytes = tasks.perform(task)
        return outcome

    return ranktrace
