"""Decides at which step boundaries this rank takes a snapshot, from which a replay can resume.

By default snapshots take about 1% of the time. `runtime/snapshots/` says what one holds.
"""

import math
import time
from typing import Any

from torch.optim import Optimizer

from ranktrace._tracer.format.event_details import SnapshotDetails
from ranktrace._tracer.format.settings import format_size
from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.facts import free_memory, ranks_on_this_host
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    current_numbers,
    gather_state,
    take_snapshot,
)
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_SHARE_OF_TIME = 0.01
_MIN_GAP_SECONDS = 5  # to replay that much costs less than to start Python
_GUESSED_BYTES_PER_SECOND = 500e6  # until a first snapshot has been timed
# Pinned memory is rounded up to powers of two, and the training needs some too.
_SHARE_OF_FREE_MEMORY = 0.25


def install(recorder: Recorder) -> None:
    """Consider a snapshot at the end of each step."""
    schedule = _SnapshotSchedule(recorder)
    recorder.hooks.on_trace_opened.append(schedule.reset)
    recorder.hooks.on_step_end.append(schedule.at_step_boundary)
    intercept(recorder, Optimizer, "load_state_dict", schedule.load_optimizer)


class _SnapshotSchedule:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_loaded_an_optimizer = False
        self.reset()

    def reset(self) -> None:
        # The first boundary, from which the speed of training is measured.
        self._first_step: int | None = None
        self._first_time = 0.0
        self._last_considered = 0  # the last step before which a snapshot could have been taken
        self._seconds_to_gather = 0.0
        self._fits = True
        self._first_numbers: UserNumbers = {}  # the user's variables; only changed ones are saved
        self._spare_memory = _SHARE_OF_FREE_MEMORY * free_memory() / ranks_on_this_host()

    def load_optimizer(self, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        if optimizer.state:
            self._has_loaded_an_optimizer = True

    def at_step_boundary(self) -> None:
        recorder = self._recorder
        every = recorder.settings.snapshot_every
        if every == 0 or not self._fits or recorder.pauses or recorder.tensor_files.has_failed:
            self._last_considered = recorder.step
            return
        if recorder.counter.is_ahead:
            return
        if self._first_step is None:
            self._at_first_boundary()
        interval = every or self._interval()
        # Not `step % interval`: the count leaps over a step whose end the counter did not foresee.
        is_due = recorder.step // interval > self._last_considered // interval
        self._last_considered = recorder.step
        if self._fits and (is_due or self._is_needed_now()):
            self._take()

    def _at_first_boundary(self) -> None:
        """Start the clock, and size up a snapshot without copying it: optimizers now have state."""
        recorder = self._recorder
        self._first_step = recorder.step
        self._first_time = time.monotonic()
        self._first_numbers = current_numbers(recorder)
        bundle = TensorBundle()
        gather_state(recorder, bundle, self._first_numbers, self._size_limit)
        self._seconds_to_gather = bundle.size / _GUESSED_BYTES_PER_SECOND
        self._check_room(bundle.size)

    def _is_needed_now(self) -> bool:
        """Return whether the user asked for this step, or it is the first of a resumed job.

        A resumed job may overwrite the checkpoint that a replay would have to start from.
        """
        recorder = self._recorder
        if recorder.step in recorder.settings.snapshot_steps:
            return recorder.step >= FIRST_USABLE_SNAPSHOT
        is_first_usable = recorder.step == FIRST_USABLE_SNAPSHOT
        has_read_a_file = recorder.counts[Kind.LOAD_FILE, Phase.INSTANT] > 0
        return is_first_usable and has_read_a_file and self._has_loaded_an_optimizer

    def _interval(self) -> float:
        """Return how many steps should lie between snapshots.

        It is a power of two, so that ranks whose clocks disagree still meet at the larger one.
        """
        assert self._first_step is not None
        steps = self._recorder.step - self._first_step
        seconds = time.monotonic() - self._first_time
        if steps <= 0 or seconds <= 0:
            return math.inf
        seconds_to_write = self._recorder.tensor_files.seconds.get(TensorFilePurpose.SNAPSHOT, 0)
        gap = max((self._seconds_to_gather + seconds_to_write) / _SHARE_OF_TIME, _MIN_GAP_SECONDS)
        exponent = math.ceil(math.log2(gap * steps / seconds))
        return float(2 ** max(exponent, 0))

    def _take(self) -> None:
        began = time.monotonic()
        bundle = TensorBundle()
        state = gather_state(self._recorder, bundle, self._first_numbers, self._size_limit)
        self._check_room(bundle.size)
        if self._fits:
            take_snapshot(self._recorder, bundle, state)
            self._seconds_to_gather = time.monotonic() - began

    @property
    def _size_limit(self) -> float:
        return min(self._recorder.share_of_disk / 2, self._spare_memory)

    def _check_room(self, size: int) -> None:
        """Stop taking snapshots, and say why, unless two fit on the disk and one in memory."""
        disk = self._recorder.share_of_disk
        if 2 * size > disk:
            reason = (
                f"two need {format_size(2 * size)} for each rank, and --max-size leaves it "
                f"{format_size(disk)}"
            )
        elif size > self._spare_memory:
            reason = (
                f"each rank would copy {format_size(size)}, and the host can spare "
                f"{format_size(self._spare_memory)}"
            )
        else:
            return
        self._fits = False
        self._recorder.event(Kind.SNAPSHOT, details=SnapshotDetails(bytes=size, fits=False))
        self._recorder.advise(f"no snapshots are taken: {reason}")
