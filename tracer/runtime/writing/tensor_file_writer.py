"""Writes each `TensorBundle` to a file, once a device has sent its tensors.

A file is laid out on the training thread, because Python crashes or hangs if it exits while another
thread is inside h5py. It is then filled from a thread of its own, which a stalled folder may block.
"""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from ranktrace._tracer.format.hdf5.file_image import FileImage
from ranktrace._tracer.format.tensor_files import TensorFilePurpose, prepare_tensor_file
from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.stop_markers import CAUSE_STALLED
from ranktrace._tracer.runtime.process.signals import deferral
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.writing.disk_thread import STALL_SECONDS, WAIT_SECONDS

_MAX_QUEUED_BYTES = 1 << 30  # beyond this, training waits instead of using up the memory
_MAX_AWAITED_BYTES = 16 << 20  # training waits for a smaller file, so that a kill cannot lose it
_DEVICE_WAIT_SECONDS = 10  # the device may be stuck for good
_DEVICE_POLL_SECONDS = 0.01
_WRITE_POLL_SECONDS = 0.05


class QueuedWrite(Protocol):
    """Copies of tensors, and the way to write them."""

    purpose: TensorFilePurpose | None  # under which its time is noted
    step: int
    size: int  # the bytes that it holds

    def ready(self) -> bool:
        """Return whether the copies have arrived on the host."""

    def is_lost(self) -> bool:
        """Return whether a device has failed, so that they never will."""

    def prepare(self) -> Callable[[], None]:
        """Do all that needs h5py. Return the rest, as a function that does not hold the copies."""


class _BundleWrite:
    """One bundle as one file."""

    def __init__(
        self, folder: Path, purpose: TensorFilePurpose, step: int, index: Any, bundle: TensorBundle
    ) -> None:
        self.purpose: TensorFilePurpose | None = purpose
        self.step = step
        self.size = bundle.size
        self._prepare = functools.partial(prepare_tensor_file, folder, purpose, step, index)
        self._bundle = bundle

    def ready(self) -> bool:
        return self._bundle.ready()

    def is_lost(self) -> bool:
        return self._bundle.is_lost()

    def prepare(self) -> Callable[[], None]:
        return self._prepare(self._bundle.contents())


class TensorFileWriter:
    """A queue of tensor files, which are written in order, one at a time."""

    def __init__(
        self,
        folder: Path,
        warn: Callable[[str, Exception], None],
        record_loss: Callable[[str], None],
        claim_thread: Callable[[], None],
    ) -> None:
        self.has_failed = False  # after which no file is written
        self.seconds: dict[TensorFilePurpose, float] = {}  # that the latest such file took
        self._folder = folder
        self._warn = warn
        self._record_loss = record_loss
        self._claim_thread = claim_thread
        self._queue: deque[QueuedWrite] = deque()
        self._polling = threading.Lock()  # any of the program's threads may poll
        self._writing: Future[None] = Future()  # of the thread that fills a file
        self._writing.set_result(None)
        self._pieces_written = 0
        self._last_progress = 0.0  # when that count was first seen
        # Held while its file is filled, since the pinned blocks of a dropped bundle are used again.
        self._last_written: QueuedWrite | None = None

    def submit(
        self, purpose: TensorFilePurpose, step: int, description: Any, bundle: TensorBundle
    ) -> None:
        """Queue a file. This waits if the device or the disk is so far behind that memory fills."""
        if self.wait_for_room(step):
            self.enqueue(_BundleWrite(self._folder, purpose, step, description, bundle))

    def wait_for_room(self, step: int) -> bool:
        """Wait while much is queued. If the folder stalls, record the loss and return False."""
        if self._wait_while(self._is_too_far_behind):
            return True
        self._record_loss(f"{CAUSE_STALLED}, so whole tensors of step {step} were not stored")
        return False

    def enqueue(self, write: QueuedWrite) -> None:
        """Queue a write without waiting, for a caller that has bounded its memory by itself."""
        if not self.has_failed:
            self._queue.append(write)

    def poll(self) -> None:
        """Begin the next file if its tensors have arrived and the previous file is finished."""
        if self._last_written and self._writing.done():
            self._last_written = None
        if self._queue:
            with self._polling:
                self._drop_lost_files()
                while self._queue and self._writing.done() and self._queue[0].ready():
                    self._attempt(self._begin, self._queue.popleft())

    def drain(self) -> None:
        """Wait until all files are written, unless the folder or the device has stalled."""
        if not self._wait_while(lambda: bool(self._queue) or not self._writing.done()):
            self._record_loss(f"{CAUSE_STALLED}, so the last whole tensors were not stored")

    def _drop_lost_files(self) -> None:
        """Files that a failed device will never fill must not hold up those behind them."""
        while self._queue and self._queue[0].is_lost():
            step = self._queue.popleft().step
            self._record_loss(f"the device failed, so whole tensors of step {step} were not stored")

    def _is_too_far_behind(self) -> bool:
        if deferral.signals:  # the program's handler goes first
            return False
        return sum(file.size for file in list(self._queue)) > _MAX_QUEUED_BYTES

    def _wait_while(self, condition: Callable[[], bool]) -> bool:
        """Return False if the folder has stalled. A slow folder gets all the time that it takes."""
        device_deadline = time.monotonic() + _DEVICE_WAIT_SECONDS
        while condition():
            self.poll()
            if not self._writing.done():
                if self._has_stalled():
                    return False
                device_deadline = time.monotonic() + _DEVICE_WAIT_SECONDS
                ends_within(self._writing, _WRITE_POLL_SECONDS)
            elif self._queue:
                if time.monotonic() > device_deadline:
                    break
                time.sleep(_DEVICE_POLL_SECONDS)
        return True

    def _has_stalled(self) -> bool:
        if self._pieces_written != FileImage.pieces_written:
            self._note_progress()
        return time.monotonic() - self._last_progress > STALL_SECONDS

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()
        self._pieces_written = FileImage.pieces_written

    def _begin(self, file: QueuedWrite) -> None:
        began = time.monotonic()
        purpose = file.purpose  # the closures must not hold the bundle: see `_last_written`
        write = file.prepare()

        def write_and_time() -> None:
            write()
            if purpose:
                self.seconds[purpose] = time.monotonic() - began

        def fill() -> None:
            self._claim_thread()
            self._attempt(write_and_time)

        self._note_progress()
        self._last_written = file
        self._writing = in_background(fill)
        if file.size < _MAX_AWAITED_BYTES:
            ends_within(self._writing, WAIT_SECONDS)

    def _attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.has_failed = True
            self._queue.clear()
            self._warn("whole tensors are no longer stored", error)
