"""Makes a trace's writes on a thread, so that a folder which stalls cannot block training.

A write to a stalled network file system cannot be interrupted. The caller therefore hands each
write over and waits for it, which keeps the trace whole if the process is killed. When one takes
too long the caller stops waiting, and writes queue in memory until the folder has caught up.
"""

import _thread
import contextlib
import ctypes
import os
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from ranktrace._tracer.launch.background import start_thread

WAIT_SECONDS = 2  # how long training waits for a write
STALL_SECONDS = 5  # after this long without progress, an ending process no longer waits
_MAX_QUEUED_BYTES = 128 << 20  # beyond this, recording stops instead of using up the memory
_BYTES_PER_JOB = 1000  # for the Python objects around a job's data
_POLL_SECONDS = 0.01

_current_cpu = getattr(ctypes.PyDLL(None), "sched_getcpu", None)  # only on Linux


class CannotRecord(Exception):
    """The trace has to end here, for the reason in the message."""


class _DiskJob(NamedTuple):
    work: Callable[[], object]
    size: int
    unfinished: _thread.LockType  # locked until the work is done
    even_after_failure: bool


class DiskThread:
    """Runs jobs in order on one thread. Callers must not use it from two threads at once."""

    def __init__(self, claim_thread: Callable[[], None], on_stall: Callable[[], None]) -> None:
        """`on_stall` is called each time that the caller stops waiting."""
        self._claim_thread = claim_thread
        self._on_stall = on_stall
        self._jobs: queue.SimpleQueue[_DiskJob | None] = queue.SimpleQueue()
        self._last_unfinished = _thread.allocate_lock()
        self._last_progress = time.monotonic()
        # Two counters instead of one, so that each is changed by one thread only.
        self._submitted_bytes = 0
        self._finished_bytes = 0
        self._error: Exception | None = None
        self._is_stalled = False
        self._thread_id = 0
        self._cpu = -1
        self._pid = os.getpid()
        self._has_thread = start_thread(self._serve)

    @property
    def is_busy(self) -> bool:
        """Whether any job is unfinished."""
        return self._last_unfinished.locked()

    def run(self, work: Callable[[], object], size: int = 0) -> None:
        """Run a job that holds `size` bytes, and raise what it or an earlier job has raised."""
        if self._submitted_bytes - self._finished_bytes > _MAX_QUEUED_BYTES:
            raise CannotRecord("the run's folder stalled for too long")
        self._submit(work, size, even_after_failure=False)
        if self._error is not None:
            raise self._error

    def clean_up(self, work: Callable[[], object]) -> None:
        """Run a job even if an earlier one has failed, and raise nothing."""
        self._submit(work, 0, even_after_failure=True)

    def drain(self) -> None:
        """Give the queued jobs a few seconds, unless the folder has been stalled for that long."""
        deadline = time.monotonic() + STALL_SECONDS
        while self.is_busy:
            if time.monotonic() > min(deadline, self._last_progress + STALL_SECONDS):
                return
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Let the thread end once it has finished the queued jobs."""
        self._jobs.put(None)
        self._has_thread = False

    def _submit(self, work: Callable[[], object], size: int, *, even_after_failure: bool) -> None:
        unfinished = _thread.allocate_lock()
        unfinished.acquire()
        job = _DiskJob(work, size + _BYTES_PER_JOB, unfinished, even_after_failure)
        self._submitted_bytes += job.size
        if not self._has_thread or os.getpid() != self._pid:  # a forked child has no thread
            self._perform(job)
            return
        if not self.is_busy:
            self._is_stalled = False
            self._last_progress = time.monotonic()
            self._move_to_callers_cpu()
        try:
            self._jobs.put(job)
        finally:  # or a KeyboardInterrupt could hide the job from `drain`
            self._last_unfinished = unfinished
        if self._is_stalled:
            return
        if unfinished.acquire(timeout=WAIT_SECONDS):
            unfinished.release()
        else:
            self._is_stalled = True
            self._on_stall()

    def _move_to_callers_cpu(self) -> None:
        """The caller is about to sleep, and waking another CPU costs more than the writes do."""
        if _current_cpu is None or not self._thread_id:
            return
        cpu = _current_cpu()
        if cpu == self._cpu:
            return
        self._cpu = cpu
        if self._thread_id != _thread.get_native_id():  # gevent's threads are not real ones
            with contextlib.suppress(OSError, ValueError):
                os.sched_setaffinity(self._thread_id, {cpu})

    def _serve(self) -> None:
        self._claim_thread()
        self._thread_id = _thread.get_native_id()
        while job := self._jobs.get():
            self._perform(job)

    def _perform(self, job: _DiskJob) -> None:
        try:
            if self._error is None or job.even_after_failure:
                job.work()
        except Exception as error:
            self._error = self._error or error
        self._finished_bytes += job.size
        self._last_progress = time.monotonic()
        job.unfinished.release()
