"""Workers on this machine.

They are fresh interpreters, and not multiprocessing's: the caller may be a user's program, which
cannot be forked once it has threads, and whose `__main__` must not run again.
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
from ranktrace._location import SEARCH_PATH_ENTRY
from ranktrace._tracer.format.errors import TraceError

_AHEAD = 4  # results for each worker that may wait for an earlier one
_START = """
import importlib, sys
descriptor, module, home, *path = sys.argv[1:]
sys.path[:] = [home, *path]
import ranktrace
sys.path[:] = path
importlib.import_module(module).serve(int(descriptor))
"""


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        arguments = [theirs.fileno(), __name__, SEARCH_PATH_ENTRY, *sys.path]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
        except OSError as error:
            raise TraceError(f"cannot start a worker: {error.strerror}; try --jobs 1") from error
        finally:
            theirs.close()

    def give(self, task: bytes) -> None:
        try:
            self.connection.send_bytes(task)
        except OSError:
            raise self._death() from None

    def take(self) -> bytes:
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()

    def _death(self) -> TraceError:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return TraceError("a worker was killed, as when memory runs out; try fewer --jobs")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return TraceError(f"a worker died ({cause}); --jobs 1 does without workers")


class Processes:
    def __init__(self) -> None:
        self.count = 0  # how many the next map uses
        self._workers: list[_Worker] = []

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Generator[Any, None, None]:
        while len(self._workers) < self.count:
            self._workers.append(_Worker())
        idle, given = self._workers[: self.count], 0
        ahead = _AHEAD * len(idle)
        busy: dict[Any, tuple[_Worker, int]] = {}
        outcomes: dict[int, bytes] = {}
        try:
            for turn in range(len(items)):
                while True:
                    while idle and given < min(len(items), turn + ahead):
                        worker = idle.pop()
                        busy[worker.connection] = worker, given
                        worker.give(
                            pickle.dumps(
                                (partial(_within, current_budget(), function), items[given])
                            )
                        )
                        given += 1
                    if not (ready := wait(busy, 0 if turn in outcomes else None)):
                        break
                    for connection in ready:
                        worker, index = busy[connection]
                        outcomes[index] = worker.take()
                        idle.append(busy.pop(connection)[0])
                yield result_of(outcomes.pop(turn))
        finally:
            for worker, _ in busy.values():
                worker.end()
                self._workers = [each for each in self._workers if each is not worker]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()


def _within(allowance: ResourceBudget | None, function: Callable[[Any], Any], item: Any) -> Any:
    with enforce_budget(allowance):
        return function(item)


def serve(descriptor: int) -> None:
    """A worker's life. It ends with its caller, even in the middle of a task."""
    connection = Connection(descriptor)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                tasks.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        outcome = perform(tasks.get())
        sys.stdout.flush()
        try:
            connection.send_bytes(outcome)
        except OSError:
            return
