"""Holds the last batches and generator states, and writes them out when training goes wrong."""

import threading
from collections import deque
from typing import Any, NamedTuple

from ranktrace._tracer.format.fingerprint import has_nonfinite
from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.batches.held_batch import HeldBatch
from ranktrace._tracer.runtime.determinism.rng import generator_states
from ranktrace._tracer.runtime.models.weights import may_overflow
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

_MOST_BATCHES, _MOST_BYTES = 16, 64 << 20
_WATCHED = (Role.LOSS, Role.APPLIED_GRADIENT)
_LARGE_BATCHES = 2  # that are too large to be copied


class _Item(NamedTuple):
    description: dict[str, Any]  # but for the tensors
    rng: dict[str, Any]
    batch: HeldBatch


class _Watched(NamedTuple):
    step: int
    cause: str
    samples: list[FingerprintRows]


def install(recorder: Recorder) -> None:
    box = _BlackBox(recorder)
    recorder.on_trace_opened.append(box.reset)
    recorder.on_read.append(box.notice)
    recorder.before_commit.append(box.poll)
    recorder.on_exception.append(box.raised)


class _BlackBox:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._ring: deque[_Item] = deque(maxlen=_MOST_BATCHES)
        self._watched: deque[_Watched] = deque()
        self._on_their_way: deque[TensorBundle] = deque(maxlen=2)
        self._has_seen_nonfinite = False
        self._polling = threading.Lock()  # any of the program's threads may poll

    def notice(
        self, event: int, role: Role, tensors: TensorList, samples: list[FingerprintRows]
    ) -> None:
        recorder = self._recorder
        if role is Role.BATCH or (role is Role.INPUT and self._stands_for_a_batch()):
            self._hold(event, role, tensors, samples)
        elif role in _WATCHED and not (self._has_seen_nonfinite or may_overflow(recorder, role)):
            self._watched.append(_Watched(recorder.step, f"non-finite {role}", samples))

    def poll(self) -> None:
        if self._on_their_way or self._watched:
            with self._polling:
                self._look_at_arrivals()

    def _look_at_arrivals(self) -> None:
        # Asking now spares asking later, when a failed device no longer answers.
        while self._on_their_way and _has_arrived(self._on_their_way[0]) is not False:
            self._on_their_way.popleft()
        while self._watched and all(map(_has_arrived, self._watched[0].samples)):
            step, cause, samples = self._watched.popleft()
            if any(has_nonfinite(each.result()[0]) for each in samples):
                self._has_seen_nonfinite = True
                self._watched.clear()
                self._write(step, cause)

    def raised(self, error: BaseException) -> None:
        has_trained = self._ring or self._recorder.step
        if has_trained and isinstance(error, Exception):  # not Ctrl-C
            self._write(self._recorder.step, type(error).__name__)

    def _stands_for_a_batch(self) -> bool:
        """A model's inputs do, in a program that has no loader."""
        spans = self._recorder.thread.spans
        return not self._recorder.counts[Kind.BATCH, Phase.BEGIN] and bool(
            spans and spans[-1].subject
        )

    def _hold(
        self, event: int, role: Role, tensors: TensorList, samples: list[FingerprintRows]
    ) -> None:
        batch = HeldBatch(tensors, samples, event, role)
        if batch.in_transit:
            self._on_their_way.append(batch.in_transit)
        description = {"event": event, "step": self._recorder.step, "role": role}
        self._ring.append(_Item(description, generator_states(), batch))
        while self._is_too_full():
            self._ring.popleft()

    def _is_too_full(self) -> bool:
        sizes = [item.batch.size for item in list(self._ring) if item.batch.is_copied]
        return sum(sizes) > _MOST_BYTES or len(self._ring) - len(sizes) > _LARGE_BATCHES

    def _write(self, step: int, cause: str) -> None:
        whole, batches = TensorBundle(), []
        for description, rng, batch in list(self._ring):
            parcel, described = batch.as_bundle()
            if _has_arrived(parcel) is None:
                continue
            whole.absorb(parcel)
            states = whole.encode(rng, description["event"], "rng")
            batches.append(description | {"tensors": described, "rng": states})
            whole.copy()
        event = self._recorder.event(Kind.BLACK_BOX, details={"step": step, "cause": cause})
        index = {"event": event, "cause": cause, "batches": batches}
        self._recorder.archive.submit(TensorFilePurpose.BLACK_BOX, step, index, whole)


def _has_arrived(work: TensorBundle | FingerprintRows) -> bool | None:
    """None if its device has failed."""
    try:
        return work.ready()
    except RuntimeError:
        return None
