"""A pool of worker processes on this machine, for `Executor`.

The caller may be a user's program, so the usual pools do not fit. `concurrent.futures` either forks
it, which is unsafe once it has threads, or runs its `__main__` again. loky does neither, but its
workers outlive a caller that is killed, and it starts two more processes to track its semaphores.
These workers are fresh interpreters with one pipe each, and they exit when that closes.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from ranktrace._analyzer.trace.resource_limits import ResourceBudget, current_budget, enforce_budget
from ranktrace._analyzer.workers.tasks import perform, result_of
from ranktrace._location import IMPORT_THIS_COPY
from ranktrace._tracer.format.errors import TraceError

# For each worker, this many results may wait for an earlier one. It bounds their memory.
_RESULTS_AHEAD = 4
# A worker imports this very copy of ranktrace, and then has the caller's `sys.path`.
_WORKER_SCRIPT = f"""{IMPORT_THIS_COPY}
descriptor, module, *path = sys.argv[1:]
sys.path[:] = path
importlib.import_module(module).serve(int(descriptor))
"""


class _WorkerProcess:
    """The caller's end of one worker, which does one task at a time."""

    def __init__(self) -> None:
        self.connection, worker_end = Pipe()
        arguments = [worker_end.fileno(), __name__, *sys.path]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[worker_end.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
        except OSError as error:
            raise TraceError(f"cannot start a worker: {error.strerror}; try --jobs 1") from error
        finally:
            worker_end.close()

    def send(self, function: Callable[[Any], Any], item: Any) -> None:
        """Give the worker a task, to be done within the caller's limits on time and memory."""
        task = pickle.dumps((partial(_call_within, current_budget(), function), item))
        try:
            self.connection.send_bytes(task)
        except OSError:
            raise self._death_error() from None

    def receive(self) -> bytes:
        """Wait for the outcome of the task, as `perform` returns it."""
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death_error() from None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()

    def _death_error(self) -> TraceError:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return TraceError("a worker was killed, as when memory runs out; try fewer --jobs")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return TraceError(f"a worker died ({cause}); --jobs 1 does without workers")


class _RunningMap:
    """The state of one `ProcessPool.map`: which workers have which items, and what came back."""

    def __init__(
        self, workers: list[_WorkerProcess], function: Callable[[Any], Any], items: Sequence[Any]
    ) -> None:
        self._function = function
        self._items = items
        self._max_ahead = _RESULTS_AHEAD * len(workers)
        self._next_to_send = 0
        self._idle = list(workers)
        self.busy: dict[_WorkerProcess, int] = {}  # the index of each one's item
        self._outcomes: dict[int, bytes] = {}  # by index, until they are asked for

    def outcome(self, index: int) -> bytes:
        """Wait for the outcome of an item, and keep all workers busy meanwhile."""
        stop = min(len(self._items), index + self._max_ahead)
        while True:
            self._send_items(stop)
            # Once the outcome is there, only workers that have already finished are served.
            finished = self._finished_workers(timeout=0 if index in self._outcomes else None)
            if not finished:
                return self._outcomes.pop(index)
            for worker in finished:
                self._outcomes[self.busy[worker]] = worker.receive()
                del self.busy[worker]
                self._idle.append(worker)

    def _send_items(self, stop: int) -> None:
        while self._idle and self._next_to_send < stop:
            worker = self._idle.pop()
            self.busy[worker] = self._next_to_send
            worker.send(self._function, self._items[self._next_to_send])
            self._next_to_send += 1

    def _finished_workers(self, timeout: float | None) -> list[_WorkerProcess]:
        ready = wait([worker.connection for worker in self.busy], timeout)
        return [worker for worker in self.busy if worker.connection in ready]


class ProcessPool:
    """Starts workers as they are needed, and keeps them from one map to the next."""

    def __init__(self) -> None:
        self.count = 0  # how many workers the next map uses
        self._workers: list[_WorkerProcess] = []

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Generator[Any, None, None]:
        """Yield the function's result for each item, in order."""
        while len(self._workers) < self.count:
            self._workers.append(_WorkerProcess())
        running = _RunningMap(self._workers[: self.count], function, items)
        try:
            for index in range(len(items)):
                yield result_of(running.outcome(index))
        finally:
            # The map was closed early, and the next one must not get these workers' results.
            for worker in running.busy:
                worker.kill()
            self._workers = [worker for worker in self._workers if worker not in running.busy]

    def close(self) -> None:
        """End all workers."""
        while self._workers:
            self._workers.pop().kill()


def _call_within(budget: ResourceBudget | None, function: Callable[[Any], Any], item: Any) -> Any:
    with enforce_budget(budget):
        return function(item)


def serve(descriptor: int) -> None:
    """Run a worker's main loop, on the pipe with this file descriptor."""
    connection = Connection(descriptor)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    # A thread reads the pipe, so that the worker ends with its caller even during a task.
    def receive_tasks() -> None:
        try:
            while True:
                tasks.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=receive_tasks, daemon=True).start()
    while True:
        outcome = perform(tasks.get())
        sys.stdout.flush()
        try:
            connection.send_bytes(outcome)
        except OSError:
            return
