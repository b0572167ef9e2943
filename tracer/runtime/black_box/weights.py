"""Stores the trained weights as they were when a loss or a gradient was first not finite.

With Triton the device has copied them by the time the host knows. Otherwise the host copies them
then, unless an update has been queued since. They go into a file of kept tensors.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from ranktrace._tracer.fingerprint import accelerator, ring
from ranktrace._tracer.fingerprint.fused.choice import choice_for
from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.black_box.device_copy import DeviceCopy
from ranktrace._tracer.runtime.black_box.room import room_in_memory, room_on_disk
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.host_copies import is_copyable
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# Finding the weights takes Python work for each, which a job that moves them in every step, as by
# offloading, must not pay for long.
_MOST_AIMS = 100
_COPY_SECONDS = 60  # a GPU's whole memory crosses the bus in less


class WeightsAtReading(NamedTuple):
    """What is needed to store the weights, if a reading turns out not to be finite."""

    event: int
    step: int
    updates: int  # how many had ended
    is_copied_by_device: bool


class WeightsKeeper:
    """The black box tells it of each reading that it checks, and of the first that fails."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._copy: DeviceCopy | None = None
        self.reset()

    def reset(self) -> None:
        """Begin a new trace. The pinned memory stays, to be used again."""
        self._is_in_use = False
        self._is_outdated = True  # the weights have moved, or others are trained
        self._aims_left = _MOST_AIMS
        self._most_tensors: dict[str, int] = {}  # in one reading, by owner

    def at_step_boundary(self, may_be_copying: bool) -> None:
        """Tell the device what to copy, unless a launch that is under way may be doing that."""
        if not self._is_outdated or not self._aims_left or not self._is_wanted:
            return
        self._is_in_use = False
        if not may_be_copying:  # with no further launch, that is soon so
            self._is_outdated = False
            self._aims_left -= 1
            self._is_in_use = self._aim()

    def watch(self, event: int, fingerprints: list[FingerprintRows]) -> WeightsAtReading | None:
        """Have the weights copied if these fingerprints, which were just queued, count a NaN."""
        recorder = self._recorder
        span = recorder.innermost()
        if span is None or span.kind not in (Kind.SCALE_LOSS, Kind.BACKWARD, Kind.OPTIMIZER_STEP):
            return None
        # A CUDA graph's replay is read afterwards, when it has made its update.
        if recorder.enclosing(Kind.GRAPH_REPLAY) or not self._is_wanted:
            return None
        for rows in fingerprints:  # a cheap sign that a model is new, or a layer was unfrozen
            owner, count = rows.heading.owner, len(rows.heading.tensors)
            if count > self._most_tensors.get(owner, 0):
                self._most_tensors[owner] = count
                self._is_outdated = True
        updates = recorder.counts[Kind.OPTIMIZER_STEP, Phase.END]
        return WeightsAtReading(event, recorder.step, updates, self._queue_copy(fingerprints))

    def store(self, reading: WeightsAtReading) -> None:
        """Queue the file with the weights of a reading that was not finite, if they still exist."""
        recorder = self._recorder
        updates = recorder.counts[Kind.OPTIMIZER_STEP, Phase.END]
        copy = self._copy
        if copy and reading.is_copied_by_device:
            bundle: TensorBundle = _ArrivingBundle(lambda: copy.is_complete)
            added = bundle.add(copy.copies, reading.event, Role.WEIGHT)
        elif (reading.step, reading.updates) == (recorder.step, updates):
            bundle = TensorBundle()
            added = bundle.add(self._trained_weights(), reading.event, Role.WEIGHT)
            if bundle.size > min(room_in_memory(), room_on_disk(recorder)):
                return
            bundle.copy()
        else:
            return
        tensors = [{"event": reading.event, "role": Role.WEIGHT, **each} for each in added]
        if tensors:
            index = {"tensors": tensors}
            recorder.tensor_files.submit(TensorFilePurpose.KEPT, reading.step, index, bundle)

    @property
    def _is_wanted(self) -> bool:
        """A job on a CPU replays exactly, and one without snapshots is to store no weights."""
        return ring.the_ring.is_in_use and self._recorder.settings.snapshot_every != 0

    def _trained_weights(self) -> list[NamedTensor]:
        parameters = self._recorder.catalog.all_parameters()
        with MetadataUnobserved():
            trained = [named for named in parameters if named.tensor.requires_grad]
            pieces = local_pieces(trained)
            return [each for each in pieces if is_copyable(each.tensor) and each.tensor.numel()]

    def _aim(self) -> bool:
        weights = self._trained_weights()
        with MetadataUnobserved():
            devices = {named.tensor.device for named in weights}
            if len(devices) != 1 or weights[0].tensor.is_cpu:
                return False
            size = sum(named.tensor.nbytes for named in weights)
        device = devices.pop()
        if size > room_on_disk(self._recorder) or choice_for(device).launcher is None:
            return False
        if self._copy is None:
            self._copy = DeviceCopy(device)
        if self._copy.device != device:
            return False
        try:
            return self._copy.aim_at(weights, room_in_memory())
        except RuntimeError as error:
            self._give_up(error)
            return False

    def _queue_copy(self, fingerprints: list[FingerprintRows]) -> bool:
        copy = self._copy
        if copy is None or not self._is_in_use:
            return False
        if not copy.is_aimed():
            self._is_outdated = True
            return False
        slots = []
        for rows in fingerprints:
            slot = rows.slot_in_ring()
            if slot is None or slot.device != copy.device:
                return False
            slots.append(slot)
        try:
            for slot, rows in zip(slots, fingerprints, strict=True):
                copy.queue(slot, len(rows.heading.tensors))
        except Exception as error:  # Triton has exceptions of its own
            self._give_up(error)
            return False
        return True

    def _give_up(self, error: Exception) -> None:
        self._aims_left = 0
        self._is_in_use = False
        if self._copy and not accelerator.has_failed(self._copy.device):
            cause = str(error).strip() or type(error).__name__
            self._recorder.advise(f"the weights before a NaN may not be kept: {cause}")


class _ArrivingBundle(TensorBundle):
    """A bundle of tensors in pinned memory, which a device is still filling."""

    def __init__(self, has_arrived: Callable[[], bool]) -> None:
        super().__init__()
        self._has_arrived = has_arrived
        self._is_copied = False
        self._deadline = time.monotonic() + _COPY_SECONDS

    def ready(self) -> bool:
        if not self._is_copied and self._has_arrived():
            self._is_copied = True
            self.copy()
        return self._is_copied and super().ready()

    def is_lost(self) -> bool:
        """A copy that never comes must not hold up the files behind it."""
        return time.monotonic() > self._deadline and not self._has_arrived()
