"""Stores the trained weights as they were when a loss or a gradient was first not finite.

With Triton the device has copied them by the time the host knows. Otherwise the host copies them
then, unless an update has been queued since. They go into a file of kept tensors.
"""

from collections.abc import Callable
from operator import attrgetter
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

_requires_grad = attrgetter("requires_grad")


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
        self._aimed_at: object = None  # which parameters there were, and which of them train
        self._is_in_use = False
        self._has_failed = False

    def at_step_boundary(self, may_be_copying: bool) -> None:
        """Tell the device what to copy, unless a launch that is under way may be doing that."""
        if self._has_failed or not self._is_wanted:
            return
        parameters = self._recorder.catalog.all_parameters()
        with MetadataUnobserved():
            trained = (parameters.keys, list(map(_requires_grad, parameters.tensors)))
        has_moved = self._is_in_use and self._copy is not None and not self._copy.is_aimed()
        if trained == self._aimed_at and not has_moved:
            return
        if may_be_copying:  # with no further launch, it will not be so for long
            self._aimed_at = None
            self._is_in_use = False
        else:
            self._aimed_at = trained
            self._is_in_use = self._aim()

    def watch(self, event: int, fingerprints: list[FingerprintRows]) -> WeightsAtReading | None:
        """Have the weights copied if these fingerprints, which were just queued, count a NaN."""
        recorder = self._recorder
        span = recorder.innermost()
        # A CUDA graph's replay is read afterwards, when it has made its update.
        if span is None or span.kind not in (Kind.BACKWARD, Kind.OPTIMIZER_STEP):
            return None
        if not self._is_wanted:
            return None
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
        if copy is None or not self._is_in_use or not copy.is_aimed():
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
        self._has_failed = True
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

    def ready(self) -> bool:
        if not self._is_copied and self._has_arrived():
            self._is_copied = True
            self.copy()
        return self._is_copied and super().ready()
