"""Writes parcels to disk once a device has sent their tensors.

A file is laid out on the training thread, because Python crashes or hangs if it exits while another
thread is inside h5py. It is then filled from a thread of its own, which a stalled folder may block.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from ranktrace._tracer.format.hdf5.file_image import FileImage
from ranktrace._tracer.format.tensor_files import TensorFilePurpose, prepare_tensor_file
from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.stop_markers import CAUSE_STALLED
from ranktrace._tracer.runtime.process.signals import deferral
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.writing.disk_thread import STALL_SECONDS, WAIT_SECONDS

_MOST_QUEUED_BYTES = 1 << 30
_LARGEST_AWAITED_BYTES = 16 << 20
_DEVICE_PATIENCE_SECONDS = 10


class _Job(NamedTuple):
    purpose: TensorFilePurpose
    step: int
    description: Any
    parcel: TensorBundle


class BundleWriter:
    def __init__(
        self,
        folder: Path,
        warn: Callable[[str, Exception], None],
        note_loss: Callable[[str], None],
        claim_thread: Callable[[], None],
    ) -> None:
        self._folder, self._claim_thread = folder, claim_thread
        self._warn, self._note_loss = warn, note_loss
        self._polling = threading.Lock()  # any of the program's threads may poll
        self._writing: Future[None] = Future()  # of the thread that fills a file
        self._writing.set_result(None)
        self._progress = (0, 0.0)  # how many pieces were written, and when that was first seen
        # Freed on the training thread, since pinned memory calls CUDA, perhaps during a capture.
        self._last_written: TensorBundle | None = None
        self._jobs: deque[_Job] = deque()
        self.has_failed = False
        self.seconds: dict[
            TensorFilePurpose, float
        ] = {}  # that the latest write of each purpose took

    def submit(
        self, purpose: TensorFilePurpose, step: int, description: Any, parcel: TensorBundle
    ) -> None:
        """Waits if the device or the disk is far behind, or the queue would fill the memory."""
        if not self._wait_while(self._is_too_far_behind):
            self._note_loss(f"{CAUSE_STALLED}, so whole tensors of step {step} were not stored")
        elif not self.has_failed:
            self._jobs.append(_Job(purpose, step, description, parcel))

    def poll(self) -> None:
        """One file at a time, in order."""
        if self._last_written and self._writing.done():
            self._last_written = None
        if self._jobs:
            with self._polling:
                while self._jobs and self._writing.done() and self._jobs[0].parcel.ready():
                    self._attempt(self._begin, self._jobs.popleft())

    def drain(self) -> None:
        if not self._wait_while(lambda: bool(self._jobs) or not self._writing.done()):
            self._note_loss(f"{CAUSE_STALLED}, so the last whole tensors were not stored")

    def _is_too_far_behind(self) -> bool:
        if deferral.signals:  # the program's handler goes first
            return False
        return sum(job.parcel.size for job in list(self._jobs)) > _MOST_QUEUED_BYTES

    def _wait_while(self, condition: Callable[[], bool]) -> bool:
        """False if the folder has stalled. One that is only slow gets the time that it takes."""
        device_deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
        while condition():
            self.poll()
            if not self._writing.done():
                if self._has_stalled():
                    return False
                device_deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
                ends_within(self._writing, 0.05)
            elif self._jobs:
                if time.monotonic() > device_deadline:
                    break
                time.sleep(0.01)
        return True

    def _has_stalled(self) -> bool:
        if self._progress[0] != FileImage.pieces_written:
            self._progress = (FileImage.pieces_written, time.monotonic())
        return time.monotonic() - self._progress[1] > STALL_SECONDS

    def _begin(self, job: _Job) -> None:
        began, purpose, contents = time.monotonic(), job.purpose, job.parcel.contents()
        write = prepare_tensor_file(self._folder, purpose, job.step, job.description, contents)

        def finish() -> None:
            write()
            self.seconds[purpose] = time.monotonic() - began

        def fill() -> None:
            self._claim_thread()
            self._attempt(finish)

        self._progress = (FileImage.pieces_written, time.monotonic())
        self._last_written = job.parcel
        self._writing = in_background(fill)
        if job.parcel.size < _LARGEST_AWAITED_BYTES:  # so that a kill does not lose it
            ends_within(self._writing, WAIT_SECONDS)

    def _attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.has_failed = True
            self._jobs.clear()
            self._warn("whole tensors are no longer stored", error)
