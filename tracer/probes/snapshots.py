"""Decides at which step boundaries this rank takes a snapshot, from which a replay can resume.

By default snapshots take about 1% of the time. `runtime/snapshots/` says what one holds, and how
it gets to the disk.
"""

import math
import time
from typing import Any

from torch.optim import Optimizer

from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.collector import SnapshotCollector
from ranktrace._tracer.runtime.snapshots.errors import MemoryShort, SnapshotLost
from ranktrace._tracer.runtime.snapshots.room import SnapshotRoom
from ranktrace._tracer.runtime.snapshots.sharing import describe_tensors
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    current_numbers,
    gather_state,
)
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_SHARE_OF_TIME = 0.01
_MIN_GAP_SECONDS = 5  # to replay that much costs less than to start Python
# However large the model, a job gets its first snapshot within twice this time. From there the gaps
# double, until they have the length that the share of time asks for.
_LONGEST_FIRST_GAP_SECONDS = 300
# Until a first snapshot has been timed: for writing what is trained, and for hashing the rest.
_GUESSED_BYTES_PER_SECOND = 500e6
_GUESSED_FROZEN_BYTES_PER_SECOND = 5e9
# A lost snapshot is made up for at the next multiple of this. All ranks notice within fewer steps.
_RETRY_INTERVAL = 16


def install(recorder: Recorder) -> None:
    """Consider a snapshot at the end of each step."""
    schedule = _SnapshotSchedule(recorder)
    hooks = recorder.hooks
    hooks.on_trace_opened.append(schedule.reset)
    hooks.on_step_end.append(schedule.at_step_boundary)
    hooks.before_commit.append(schedule.poll)
    hooks.on_exception.append(lambda _: schedule.finish())
    hooks.on_exit.append(schedule.finish)
    intercept(recorder, Optimizer, "load_state_dict", schedule.load_optimizer)


class _SnapshotSchedule:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_loaded_an_optimizer = False
        self.reset()

    def reset(self) -> None:
        self._collector: SnapshotCollector | None = None  # made at the first boundary
        self._room = SnapshotRoom(self._recorder)
        # The first boundary, from which the speed of training is measured.
        self._first_step = 0
        self._first_time = 0.0
        self._last_considered = 0  # the last step before which a snapshot could have been taken
        self._guessed_seconds: float | None = None  # for a snapshot, until one has been taken
        self._is_retrying = False
        self._surprises = 0  # of the collector, that have been made up for
        self._first_numbers: UserNumbers = {}  # the user's variables; only changed ones are saved

    def load_optimizer(self, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        if optimizer.state:
            self._has_loaded_an_optimizer = True

    def poll(self) -> None:
        if self._collector and self._collector.is_busy:
            self._collector.poll()

    def finish(self) -> None:
        if self._collector:
            self._collector.finish()
            self._room.at_end(self._collector)

    def at_step_boundary(self) -> None:
        recorder = self._recorder
        if self._collector:
            self._collector.at_boundary()
            self._note_results(self._collector)
        every = recorder.settings.snapshot_every
        is_off = every == 0 or self._room.is_exhausted or recorder.tensor_files.has_failed
        if is_off or recorder.pauses:
            self._last_considered = recorder.step
            return
        if recorder.counter.is_ahead:
            return
        collector = self._collector or self._at_first_boundary()
        intervals = [every or self._interval(collector)]
        if self._is_retrying:
            intervals.append(_RETRY_INTERVAL)
        # Not `step % interval`: the count leaps over a step whose end the counter did not foresee.
        is_due = any(recorder.step // each > self._last_considered // each for each in intervals)
        self._last_considered = recorder.step
        if (is_due or self._is_needed_now()) and self._room.is_left(collector):
            self._is_retrying = False
            self._room.measure_for_variables()
            if collector.take():
                self._guessed_seconds = None
            self._note_results(collector)

    def _at_first_boundary(self) -> SnapshotCollector:
        """Start the clock, and size up a snapshot without copying it: optimizers now have state."""
        recorder = self._recorder
        self._first_step = recorder.step
        self._first_time = time.monotonic()
        self._first_numbers = current_numbers(recorder)
        collector = self._collector = SnapshotCollector(recorder, self._gather)

        without_variables = TensorBundle()
        gather_state(recorder, without_variables, self._first_numbers, 0)
        tensors = list(describe_tensors(without_variables).values())
        self._room.size_up(collector, tensors)
        trained = sum(tensor.size for tensor in tensors if tensor.is_trained)
        frozen = without_variables.size - trained
        self._guessed_seconds = (
            trained / _GUESSED_BYTES_PER_SECOND + frozen / _GUESSED_FROZEN_BYTES_PER_SECOND
        )
        if not self._room.is_exhausted:
            collector.rehearse()
        return collector

    def _gather(self, bundle: TensorBundle) -> dict[str, Any]:
        return gather_state(self._recorder, bundle, self._first_numbers, self._room.for_variables)

    def _note_results(self, collector: SnapshotCollector) -> None:
        if collector.loss and not isinstance(collector.loss, MemoryShort):
            # Once for each cause, or one that lasts would cost a snapshot every few steps.
            self._is_retrying |= self._recorder.is_first_time((SnapshotLost, str(collector.loss)))
        # Only the rank that copies a replica loses its snapshot, but all must take the next one.
        self._is_retrying |= collector.surprises > self._surprises
        self._surprises = collector.surprises
        self._room.report(collector)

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

    def _interval(self, collector: SnapshotCollector) -> float:
        """Return how many steps should lie between snapshots.

        It is a power of two, so that ranks whose clocks disagree still meet at the larger one.
        """
        steps = self._recorder.step - self._first_step
        seconds = time.monotonic() - self._first_time
        if steps <= 0 or seconds <= 0:
            return math.inf
        gap = max(self._seconds_for_a_snapshot(collector) / _SHARE_OF_TIME, _MIN_GAP_SECONDS)
        gap = min(gap, max(_LONGEST_FIRST_GAP_SECONDS, seconds / 2))
        exponent = math.ceil(math.log2(gap * steps / seconds))
        return float(2 ** max(exponent, 0))

    def _seconds_for_a_snapshot(self, collector: SnapshotCollector) -> float:
        """Count all that has changed, whichever rank wrote it, so that ranks come to one answer."""
        if self._guessed_seconds is not None:
            return self._guessed_seconds
        writer = self._recorder.tensor_files
        seconds = collector.seconds_spent + writer.seconds.get(TensorFilePurpose.SNAPSHOT, 0)
        speed = collector.bytes_per_second or _GUESSED_BYTES_PER_SECOND
        return seconds + collector.changed_bytes / speed
