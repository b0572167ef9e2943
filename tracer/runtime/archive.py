"""Writes parcels to disk once a device has sent their tensors.

On the training thread: Python crashes or hangs if it exits while another thread is inside h5py.
"""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..format.bundle import Purpose, write_bundle
from .host import comes_from_signal_handler
from .parcels import Parcel

_MOST_QUEUED_BYTES = 1 << 30
_DEVICE_PATIENCE_SECONDS = 10


class _Job(NamedTuple):
    purpose: Purpose
    step: int
    description: Any
    parcel: Parcel


class Archive:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._jobs: deque[_Job] = deque()
        self.has_failed = False
        self.seconds: dict[Purpose, float] = {}  # that the latest write of each purpose took

    def submit(self, purpose: Purpose, step: int, description: Any, parcel: Parcel) -> None:
        """Waits if the device has fallen far behind, since the queue would fill the memory."""
        if sum(job.parcel.size for job in list(self._jobs)) > _MOST_QUEUED_BYTES:
            self.drain()
        if not self.has_failed:
            self._jobs.append(_Job(purpose, step, description, parcel))

    def poll(self) -> None:
        while job := self._next_ready():
            self._write(job)

    def drain(self) -> None:
        deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
        self.poll()
        while self._jobs and time.monotonic() < deadline:
            time.sleep(0.01)
            self.poll()

    def _next_ready(self) -> _Job | None:
        return self._jobs.popleft() if self._jobs and self._jobs[0].parcel.ready() else None

    def _write(self, job: _Job) -> None:
        began = time.monotonic()
        try:
            write_bundle(
                self._folder, job.purpose, job.step, job.description, job.parcel.contents()
            )
            self.seconds[job.purpose] = time.monotonic() - began
        except Exception as error:
            if comes_from_signal_handler(error):
                raise
            self.has_failed = True
            self._jobs.clear()
            self._warn(f"whole tensors are no longer stored, and training goes on: {error}")
