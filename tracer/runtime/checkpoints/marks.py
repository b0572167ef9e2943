"""Makes the job's own checkpoints usable as snapshots, by writing a small mark for each.

A replay goes back to the boundary of the step in which the job saved. That a step saves shows only
later, so the generators' states are remembered at every boundary. The other state is gathered at
the step's first forward pass with gradients. By then the script has stepped its scheduler, averaged
its weights and written all the checkpoint's files, and nothing has been trained since. A save
that comes later, as between two micro-batches, gets a mark at once, without the script's variables.

Where only rank 0 saves, the other ranks hear of it through `save_notices.py`, and then write their
generators' states alone.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT, TensorFilePurpose
from ranktrace._tracer.runtime.checkpoints.mark_contents import (
    StepBoundary,
    UnwrittenMark,
    encode_generators,
    gather_mark,
)
from ranktrace._tracer.runtime.checkpoints.save_notices import REMEMBERED_STEPS, SaveNotices
from ranktrace._tracer.runtime.determinism.rng import generator_states
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    current_numbers,
)
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

# Some scripts save a log, or take an optimizer's state to print its rate, in every step. Such steps
# get the first few marks, and then one only while all have taken less than this share of the time.
_FREE_MARKS = 16
_SHARE_OF_TIME = 0.01
_MAX_PATHS = 256


@dataclass
class _OpenStep:
    """What has happened in the current step, if it can be started from."""

    boundary: StepBoundary
    thread: int
    updates: int  # before the step
    has_trained: bool = False  # a forward pass with gradients has begun
    is_due: bool = False
    paths: list[str] = field(default_factory=list)
    last_save_time: float = 0.0
    mark: UnwrittenMark | None = None


class CheckpointMarker:
    """Writes the marks of one process."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        """Start afresh, for a new trace."""
        self._began = time.monotonic()
        self._marks_made = 0
        self._seconds_spent = 0.0
        self._constants: UserNumbers | None = None  # the script's numbers at the first boundary
        self._notices: SaveNotices | None = None  # with several ranks
        self._unmarked: deque[StepBoundary] = deque(maxlen=REMEMBERED_STEPS)  # for the notices
        self._last_step_by_sign: dict[str, int] = {}
        self._step: _OpenStep | None = None
        self._unwritten: deque[UnwrittenMark] = deque()

    def at_step_boundary(self) -> None:
        """Finish the last step's mark, and remember the generators' states for the next one."""
        recorder = self._recorder
        if self._constants is None:
            self._constants = current_numbers(recorder)
            self._notices = SaveNotices.for_this_rank(recorder)
        self._close_step()
        if self._notices:
            self._follow(self._notices.poll(recorder.step))
        if recorder.step >= FIRST_USABLE_SNAPSHOT and not recorder.counter.is_ahead:
            boundary = StepBoundary(recorder.step, generator_states(), recorder.marks.all())
            self._step = _OpenStep(boundary, threading.get_ident(), recorder.counter.updates)

    def note_save(self, sign: str, path: str | None) -> None:
        """Note a sign that this step saves, such as `torch.save`, with the file or folder."""
        step = self._step
        if step is None or step.thread != threading.get_ident():  # which saves an earlier state
            return
        is_habit = self._last_step_by_sign.get(sign) == step.boundary.step - 1
        self._last_step_by_sign[sign] = step.boundary.step
        has_time = self._seconds_spent < _SHARE_OF_TIME * (time.monotonic() - self._began)
        step.is_due |= has_time or not is_habit or self._marks_made < _FREE_MARKS
        step.last_save_time = time.time()
        if path and len(step.paths) < _MAX_PATHS:
            step.paths.append(without_secrets(path))
        if step.has_trained and not self._recorder.innermost():
            self._gather_if_due(step)

    def before_batch_or_forward(self) -> None:
        """Gather the mark of a step that has saved, as it begins to train."""
        step = self._step
        if step and not step.has_trained and is_training_forward(self._recorder):
            step.last_save_time = time.time()
            self._gather_if_due(step)
            step.has_trained = True

    def write_ready(self) -> None:
        """Queue the marks whose hashes a device has sent."""
        while self._unwritten and self._unwritten[0].fingerprints.ready():
            mark = self._unwritten.popleft()
            hashes = mark.fingerprints.result()["hash"].tolist()
            for entry, tensor_hash in zip(mark.entries, hashes, strict=True):
                entry["hash"] = tensor_hash
            self._submit(mark.step, mark.state, mark.bundle)

    def finish(self) -> None:
        """Write what is left, as the process ends."""
        self._close_step()
        if self._notices:
            self._follow(self._notices.read_at_the_end())

    def _gather_if_due(self, step: _OpenStep) -> None:
        recorder = self._recorder
        if not step.is_due or step.mark or recorder.counter.updates != step.updates:
            return
        if recorder.pauses or recorder.tensor_files.has_failed:
            return
        began = time.monotonic()
        step.mark = gather_mark(
            recorder, step.boundary, self._constants or {}, has_trained=step.has_trained
        )
        self._marks_made += 1
        self._seconds_spent += time.monotonic() - began
        if self._notices:
            self._notices.announce(step.boundary.step)

    def _close_step(self) -> None:
        step, self._step = self._step, None
        if step and step.mark:
            step.mark.state.update(paths=step.paths, time=step.last_save_time)
            self._unwritten.append(step.mark)
        elif step and self._notices:
            self._unmarked.append(step.boundary)
        self.write_ready()

    def _follow(self, saved_steps: set[int]) -> None:
        """Write the generators' states for the steps in which only rank 0 has saved."""
        if not saved_steps:
            return
        for _ in range(len(self._unmarked)):
            boundary = self._unmarked.popleft()
            if boundary.step not in saved_steps:
                self._unmarked.append(boundary)
                continue
            bundle = TensorBundle()
            index = encode_generators(boundary, bundle)
            bundle.copy()
            self._submit(boundary.step, index, bundle)

    def _submit(self, step: int, index: dict[str, Any], bundle: TensorBundle) -> None:
        self._recorder.tensor_files.submit(TensorFilePurpose.CHECKPOINT_MARK, step, index, bundle)


def is_training_forward(recorder: Recorder) -> bool:
    """In the hook `before_batch_or_forward`, tell whether a forward pass with gradients begins."""
    return recorder.thread.in_forward and torch.is_grad_enabled()
