"""Takes snapshots of this rank's state at step boundaries, for about 1% of the time."""

import math
import time
from typing import Any

from torch.optim import Optimizer

from ranktrace._tracer.format.settings import format_size
from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.facts import ranks_on_this_host
from ranktrace._tracer.runtime.process.host import free_memory
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    current_numbers,
    gather_state,
    take_snapshot,
)
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_SHARE_OF_TIME = 0.01
_SHORTEST_GAP_SECONDS = 5  # to replay that much costs less than to start Python
_GUESSED_BYTES_PER_SECOND = 500e6  # until a first snapshot has been timed


def install(recorder: Recorder) -> None:
    snapshots = _Snapshots(recorder)
    recorder.on_trace_opened.append(snapshots.reset)
    recorder.on_step_end.append(snapshots.consider)
    intercept(recorder, Optimizer, "load_state_dict", snapshots.notice_load)


class _Snapshots:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_loaded_an_optimizer = False
        self.reset()

    def reset(self) -> None:
        self._first: tuple[int, float] | None = None  # a step, and when it began
        self._considered = 0  # the last step before which one could have been taken
        self._cost = 0.0  # seconds
        self._fits = True
        self._constants: UserNumbers = {}
        self._spare_memory = free_memory() / ranks_on_this_host()

    def notice_load(self, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        self._has_loaded_an_optimizer |= bool(optimizer.state)

    def consider(self) -> None:
        recorder, every = self._recorder, self._recorder.settings.snapshot_every
        if every == 0 or not self._fits or recorder.pauses or recorder.archive.has_failed:
            self._considered = recorder.step
            return
        if recorder.counter.is_ahead:
            return
        if self._first is None:  # the optimizer has its state by now
            self._first = (recorder.step, time.monotonic())
            self._constants = current_numbers(recorder)
            gather_state(recorder, parcel := TensorBundle(), self._constants, self._largest)
            self._cost = parcel.size / _GUESSED_BYTES_PER_SECOND
            self._check_room(parcel)
        # The count leaps over a step whose end the counter did not foresee.
        interval = every or self._interval()
        is_due = recorder.step // interval > self._considered // interval
        self._considered = recorder.step
        if self._fits and (is_due or self._is_wanted()):
            self._take()

    def _is_wanted(self) -> bool:
        """A resumed job may overwrite the checkpoint that a replay would have to start from."""
        recorder = self._recorder
        if recorder.step in recorder.settings.snapshot_steps:
            return recorder.step >= FIRST_USABLE_SNAPSHOT
        is_first_usable = recorder.step == FIRST_USABLE_SNAPSHOT
        has_read_a_file = recorder.counts[Kind.LOAD_FILE, Phase.INSTANT] > 0
        return is_first_usable and has_read_a_file and self._has_loaded_an_optimizer

    def _interval(self) -> float:
        """A power of two, so that ranks whose clocks disagree still meet at the larger one."""
        assert self._first is not None
        steps, seconds = self._recorder.step - self._first[0], time.monotonic() - self._first[1]
        cost = self._cost + self._recorder.archive.seconds.get(TensorFilePurpose.SNAPSHOT, 0)
        gap = max(cost / _SHARE_OF_TIME, _SHORTEST_GAP_SECONDS)
        if steps <= 0 or seconds <= 0:
            return math.inf
        return float(2 ** max(math.ceil(math.log2(gap * steps / seconds)), 0))

    def _take(self) -> None:
        recorder, parcel, began = self._recorder, TensorBundle(), time.monotonic()
        state = gather_state(recorder, parcel, self._constants, self._largest)
        self._check_room(parcel)
        if self._fits:
            take_snapshot(recorder, parcel, state)
            self._cost = time.monotonic() - began

    @property
    def _largest(self) -> float:
        return min(self._recorder.share_of_disk / 2, self._spare_memory / 4)

    def _check_room(self, parcel: TensorBundle) -> None:
        share, size = self._recorder.share_of_disk, parcel.size
        # Pinned memory is rounded up to powers of two, and the training needs some too.
        spare = self._spare_memory / 4
        self._fits = 2 * size <= share and size <= spare
        if not self._fits:
            lack = (
                f"two need {format_size(2 * size)} for each rank, and --max-size leaves it "
                f"{format_size(share)}"
            )
            if 2 * size <= share:
                lack = (
                    f"each rank would copy {format_size(size)}, and the host can spare "
                    f"{format_size(spare)}"
                )
            self._recorder.event(Kind.SNAPSHOT, details={"bytes": size, "fits": False})
            self._recorder.advise(f"no snapshots are taken: {lack}")
