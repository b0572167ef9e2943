"""Holds the last batches and generator states, and writes them out when training goes wrong.

Going wrong means an exception, or the first loss or applied gradient that is not finite. For
those, `runtime/black_box/` also keeps the weights of a job on a device.
"""

import threading
from collections import deque
from typing import Any, NamedTuple

from ranktrace._tracer.format.event_details import BlackBoxDetails
from ranktrace._tracer.format.fingerprint import has_nonfinite
from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.batches.held_batch import HeldBatch
from ranktrace._tracer.runtime.black_box.weights import WeightsAtReading, WeightsKeeper
from ranktrace._tracer.runtime.determinism.rng import generator_states
from ranktrace._tracer.runtime.models.weights import may_overflow
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

# Bounds on the memory that the held batches take.
_MAX_BATCHES = 16
_MAX_COPIED_BYTES = 64 << 20
_MAX_UNCOPIED_BATCHES = 2  # that are too large to be copied, and so are kept alive
_CHECKED_ROLES = (Role.LOSS, Role.APPLIED_GRADIENT)


def install(recorder: Recorder) -> None:
    """Follow the readings that other probes take."""
    box = _BlackBox(recorder)
    recorder.hooks.on_trace_opened.append(box.reset)
    recorder.hooks.on_read.append(box.on_read)
    recorder.hooks.before_commit.append(box.poll)
    recorder.hooks.on_step_end.append(box.at_step_boundary)
    recorder.hooks.on_exception.append(box.on_exception)


class _RecentBatch(NamedTuple):
    description: dict[str, Any]  # for the file's index, as yet without the tensors
    rng: dict[str, Any]
    batch: HeldBatch


class _UncheckedReading(NamedTuple):
    step: int
    cause: str  # to be given if it turns out not to be finite
    fingerprints: list[FingerprintRows]
    weights: WeightsAtReading | None


class _BlackBox:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._weights = WeightsKeeper(recorder)
        self.reset()

    def reset(self) -> None:
        self._weights.reset()
        self._recent: deque[_RecentBatch] = deque(maxlen=_MAX_BATCHES)
        self._unchecked: deque[_UncheckedReading] = deque()
        self._has_seen_nonfinite = False
        self._step_with_closure: int | None = None  # the latest such event
        self._polling = threading.Lock()  # any of the program's threads may poll

    def on_read(
        self, event: int, role: Role, tensors: TensorList, fingerprints: list[FingerprintRows]
    ) -> None:
        recorder = self._recorder
        if role is Role.BATCH or (role is Role.INPUT and self._inputs_stand_for_batch()):
            self._hold(event, role, tensors, fingerprints)
        elif role in _CHECKED_ROLES:
            if not may_overflow(recorder, role):
                self._check_later(event, role, fingerprints)
        elif role is Role.GRADIENT and (steps := recorder.enclosing(Kind.OPTIMIZER_STEP)):
            # A closure makes the gradients to apply, which are read again only after the update.
            self._step_with_closure = steps[-1].seq
            if not recorder.counts[Kind.SCALE_LOSS, Phase.BEGIN]:  # or they may overflow
                self._check_later(event, Role.APPLIED_GRADIENT, fingerprints)

    def at_step_boundary(self) -> None:
        if not self._has_seen_nonfinite:
            in_flight = [reading.weights for reading in list(self._unchecked)]
            may_be_copying = any(each and each.is_copied_by_device for each in in_flight)
            self._weights.at_step_boundary(may_be_copying)

    def on_exception(self, error: BaseException) -> None:
        has_trained = self._recent or self._recorder.step
        if has_trained and isinstance(error, Exception):  # not Ctrl-C
            self._write(self._recorder.step, type(error).__name__)

    def poll(self) -> None:
        if self._unchecked:
            with self._polling:
                self._check_arrivals()

    def _check_later(self, event: int, role: Role, fingerprints: list[FingerprintRows]) -> None:
        if self._has_seen_nonfinite:
            return
        weights = None
        if event != self._step_with_closure:
            weights = self._weights.watch(event, fingerprints)
        cause = f"non-finite {role}"
        self._unchecked.append(_UncheckedReading(self._recorder.step, cause, fingerprints, weights))

    def _check_arrivals(self) -> None:
        while self._unchecked and all(rows.ready() for rows in self._unchecked[0].fingerprints):
            step, cause, fingerprints, weights = self._unchecked.popleft()
            if any(has_nonfinite(rows.result()[0]) for rows in fingerprints):
                self._has_seen_nonfinite = True
                self._unchecked.clear()
                self._write(step, cause)
                if weights:
                    self._weights.store(weights)

    def _inputs_stand_for_batch(self) -> bool:
        """Return whether the running call is a model's, in a program that has no loader."""
        if self._recorder.counts[Kind.BATCH, Phase.BEGIN]:
            return False
        spans = self._recorder.thread.spans
        return bool(spans and spans[-1].subject)

    def _hold(
        self, event: int, role: Role, tensors: TensorList, fingerprints: list[FingerprintRows]
    ) -> None:
        batch = HeldBatch(tensors, fingerprints, event, role)
        description = {"event": event, "step": self._recorder.step, "role": role}
        self._recent.append(_RecentBatch(description, generator_states(), batch))
        while self._is_too_full():
            self._recent.popleft()

    def _is_too_full(self) -> bool:
        copied_sizes = [held.batch.size for held in list(self._recent) if held.batch.is_copied]
        uncopied = len(self._recent) - len(copied_sizes)
        return sum(copied_sizes) > _MAX_COPIED_BYTES or uncopied > _MAX_UNCOPIED_BATCHES

    def _write(self, step: int, cause: str) -> None:
        whole = TensorBundle()
        batches = []
        for description, rng, batch in list(self._recent):
            bundle, tensors = batch.as_bundle()
            if bundle.is_lost():
                continue
            whole.absorb(bundle)
            states = whole.encode(rng, description["event"], "rng")
            batches.append(description | {"tensors": tensors, "rng": states})
            whole.copy()
        event = self._recorder.event(
            Kind.BLACK_BOX, details=BlackBoxDetails(step=step, cause=cause)
        )
        index = {"event": event, "cause": cause, "batches": batches}
        self._recorder.tensor_files.submit(TensorFilePurpose.BLACK_BOX, step, index, whole)
