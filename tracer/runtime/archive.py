"""Writes parcels to disk on a thread of its own, once a device has sent their tensors."""

import _thread
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..format.bundle import Purpose, write_bundle
from .parcels import Parcel

_MOST_QUEUED_BYTES = 1 << 30
_DEVICE_PATIENCE_SECONDS = 10


class _Job(NamedTuple):
    purpose: Purpose
    step: int
    description: Any
    parcel: Parcel


class Archive:
    def __init__(
        self, folder: Path, warn: Callable[[str], None], claim_thread: Callable[[], None]
    ) -> None:
        self._folder, self._warn, self._claim_thread = folder, warn, claim_thread
        self._jobs: deque[_Job] = deque()
        self._writing = _thread.allocate_lock()
        self.has_failed = False
        self.seconds: dict[Purpose, float] = {}  # that the latest write of each purpose took

    @property
    def is_idle(self) -> bool:
        return not self._jobs and not self._writing.locked()

    def submit(self, purpose: Purpose, step: int, description: Any, parcel: Parcel) -> None:
        """Waits if the disk has fallen far behind, since the queue would fill the memory."""
        if sum(job.parcel.size for job in list(self._jobs)) > _MOST_QUEUED_BYTES:
            self.drain()
        if not self.has_failed:
            self._jobs.append(_Job(purpose, step, description, parcel))

    def poll(self) -> None:
        """Called by the training thread, which alone may ask a device about its progress."""
        if self._jobs and self._writing.acquire(blocking=False):
            if job := self._next_ready():
                # Not through `threading`, where the user's program would see it.
                _thread.start_new_thread(self._write_in_background, (job,))
            else:
                self._writing.release()

    def drain(self) -> None:
        """Write all, on this thread: a process that is exiting can start no other."""
        deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
        while not self.is_idle and time.monotonic() < deadline:
            self._writing.acquire()
            if job := self._next_ready():
                self._write(job)
                deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
            else:
                self._writing.release()
                time.sleep(0.01)

    def _next_ready(self) -> _Job | None:
        return self._jobs.popleft() if self._jobs and self._jobs[0].parcel.ready() else None

    def _write_in_background(self, job: _Job) -> None:
        self._claim_thread()
        self._write(job)

    def _write(self, job: _Job) -> None:
        began = time.monotonic()
        try:
            write_bundle(
                self._folder, job.purpose, job.step, job.description, job.parcel.contents()
            )
            self.seconds[job.purpose] = time.monotonic() - began
        except Exception as error:
            self.has_failed = True
            self._jobs.clear()
            self._warn(f"whole tensors are no longer stored, and training goes on: {error}")
        finally:
            self._writing.release()
