"""Writes parcels to disk once a device has sent their tensors.

A file is laid out on the training thread, because Python crashes or hangs if it exits while another
thread is inside h5py. A large one is then filled from a thread of its own.
"""

import _thread
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..format.bundle import Purpose, prepare_bundle
from .parcels import Parcel

_MOST_QUEUED_BYTES = 1 << 30
_LEAST_BYTES_FOR_A_THREAD = 16 << 20
_DEVICE_PATIENCE_SECONDS = 10


class _Job(NamedTuple):
    purpose: Purpose
    step: int
    description: Any
    parcel: Parcel


class Archive:
    def __init__(
        self, folder: Path, warn: Callable[[str, Exception], None], claim_thread: Callable[[], None]
    ) -> None:
        self._folder, self._warn, self._claim_thread = folder, warn, claim_thread
        self._polling = threading.Lock()  # any of the program's threads may poll
        self._writing = threading.Lock()  # locked while a thread fills a file
        # Freed on the training thread, since pinned memory calls CUDA, perhaps during a capture.
        self._last_written: Parcel | None = None
        self._jobs: deque[_Job] = deque()
        self.has_failed = False
        self.seconds: dict[Purpose, float] = {}  # that the latest write of each purpose took

    def submit(self, purpose: Purpose, step: int, description: Any, parcel: Parcel) -> None:
        """Waits if the device or the disk is far behind, or the queue would fill the memory."""
        if sum(job.parcel.size for job in list(self._jobs)) > _MOST_QUEUED_BYTES:
            self.drain()
        if not self.has_failed:
            self._jobs.append(_Job(purpose, step, description, parcel))

    def poll(self) -> None:
        """One file at a time, in order."""
        if self._last_written and not self._writing.locked():
            self._last_written = None
        if self._jobs:
            with self._polling:
                while self._jobs and not self._writing.locked() and self._jobs[0].parcel.ready():
                    self._attempt(self._begin, self._jobs.popleft())

    def drain(self) -> None:
        deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
        while self._jobs or self._writing.locked():
            with self._writing:  # the disk gets all the time that it takes
                pass
            self.poll()
            if self._jobs and not self._writing.locked():
                if time.monotonic() > deadline:
                    return
                time.sleep(0.01)

    def _begin(self, job: _Job) -> None:
        began, purpose, contents = time.monotonic(), job.purpose, job.parcel.contents()
        write = prepare_bundle(self._folder, purpose, job.step, job.description, contents)

        def finish() -> None:
            write()
            self.seconds[purpose] = time.monotonic() - began

        if job.parcel.size < _LEAST_BYTES_FOR_A_THREAD:
            finish()
            return
        writing = threading.Lock()
        writing.acquire()

        def in_background(held: list[Parcel]) -> None:
            self._claim_thread()
            self._attempt(finish)
            held.clear()
            writing.release()

        try:
            _thread.start_new_thread(in_background, ([job.parcel],))  # unseen by the program
        except RuntimeError:  # Python is ending
            finish()
        else:
            self._writing, self._last_written = writing, job.parcel

    def _attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.has_failed = True
            self._jobs.clear()
            self._warn("whole tensors are no longer stored", error)
