"""Takes snapshots of this rank's state at step boundaries, for about 1% of the time."""

import math
import time

from ..format.bundle import Purpose
from ..format.settings import format_size
from ..format.vocabulary import Kind
from ..runtime.facts import ranks_on_this_host
from ..runtime.host import free_memory
from ..runtime.parcels import Parcel
from ..runtime.recorder import Recorder
from ..runtime.state import gather_state

_SHARE_OF_TIME = 0.01
_SHORTEST_GAP_SECONDS = 5  # to replay that much costs less than to start Python
_GUESSED_BYTES_PER_SECOND = 500e6  # until a first snapshot has been timed


def install(recorder: Recorder) -> None:
    snapshots = _Snapshots(recorder)
    recorder.on_start.append(snapshots.reset)
    recorder.on_step.append(snapshots.consider)


class _Snapshots:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._first: tuple[int, float] | None = None  # a step, and when it began
        self._cost = 0.0  # seconds
        self._fits = True
        self._spare_memory = free_memory() / ranks_on_this_host()

    def consider(self) -> None:
        recorder, every = self._recorder, self._recorder.settings.snapshot_every
        if every == 0 or not self._fits or recorder.pauses or recorder.archive.has_failed:
            return
        if self._first is None:  # the optimizer has its state by now
            self._first = (recorder.step, time.monotonic())
            gather_state(recorder, parcel := Parcel())
            self._cost = parcel.size / _GUESSED_BYTES_PER_SECOND
            self._check_room(parcel)
        if self._fits and recorder.step % (every or self._interval()) == 0:
            self._take()

    def _interval(self) -> float:
        """A power of two, so that ranks whose clocks disagree still meet at the larger one."""
        assert self._first is not None
        steps, seconds = self._recorder.step - self._first[0], time.monotonic() - self._first[1]
        cost = self._cost + self._recorder.archive.seconds.get(Purpose.SNAPSHOT, 0)
        gap = max(cost / _SHARE_OF_TIME, _SHORTEST_GAP_SECONDS)
        if steps <= 0 or seconds <= 0:
            return math.inf
        return float(2 ** max(math.ceil(math.log2(gap * steps / seconds)), 0))

    def _take(self) -> None:
        recorder, parcel, began = self._recorder, Parcel(), time.monotonic()
        state = gather_state(recorder, parcel)
        self._check_room(parcel)
        if self._fits:
            parcel.copy()
            event = recorder.event(
                Kind.SNAPSHOT, details={"step": recorder.step, "bytes": parcel.size}
            )
            recorder.archive.submit(
                Purpose.SNAPSHOT, recorder.step, {"event": event, **state}, parcel
            )
            self._cost = time.monotonic() - began

    def _check_room(self, parcel: Parcel) -> None:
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
