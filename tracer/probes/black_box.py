"""Holds the last batches and generator states, and writes them out when training goes wrong."""

from collections import deque
from typing import Any, NamedTuple

from ..format.bundle import Purpose
from ..format.fingerprint import has_nonfinite
from ..format.vocabulary import Kind, Phase, Role
from ..runtime.host import comes_from_signal_handler
from ..runtime.listing import Listing
from ..runtime.parcels import Parcel
from ..runtime.recorder import Recorder
from ..runtime.rng import generator_states
from ..runtime.samples import Sample

_MOST_BATCHES, _MOST_BYTES = 16, 64 << 20
# Copying more would slow a step. Of a loader's larger batches the newest are held as they are.
_LARGEST_COPY, _LARGE_BATCHES = 8 << 20, 2


class _Item(NamedTuple):
    description: dict[str, Any]
    rng: dict[str, Any]
    parcel: Parcel
    is_copied: bool


class _Watched(NamedTuple):
    step: int
    cause: str
    samples: list[Sample]


def install(recorder: Recorder) -> None:
    box = _BlackBox(recorder)
    recorder.on_start.append(box.reset)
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
        self._has_seen_nonfinite = False

    def notice(self, event: int, role: Role, tensors: Listing, samples: list[Sample]) -> None:
        recorder = self._recorder
        if role is Role.BATCH or (role is Role.INPUT and self._stands_for_a_batch()):
            self._hold(event, role, tensors)
        elif self._must_be_finite(role) and not self._has_seen_nonfinite:
            self._watched.append(_Watched(recorder.step, f"non-finite {role}", samples))

    def poll(self) -> None:
        # Asking now spares asking later, when a failed device no longer answers.
        for item in list(self._ring)[-2:]:
            _has_arrived(item.parcel)
        while self._watched and all(map(_has_arrived, self._watched[0].samples)):
            step, cause, samples = self._watched.popleft()
            if any(has_nonfinite(each.result()[0]) for each in samples):
                self._has_seen_nonfinite = True
                self._watched.clear()
                self._write(step, cause)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, Exception):  # not Ctrl-C
            self._write(self._recorder.step, type(error).__name__)

    def _must_be_finite(self, role: Role) -> bool:
        # A fused optimizer is called with overflowed gradients too, and skips by itself.
        is_applied = role is Role.APPLIED_GRADIENT and not self._recorder.enclosing(
            Kind.SCALER_STEP
        )
        return is_applied or role is Role.LOSS

    def _stands_for_a_batch(self) -> bool:
        """A model's inputs do, in a program that has no loader."""
        spans = self._recorder.thread.spans
        return not self._recorder.counts[Kind.BATCH, Phase.BEGIN] and bool(
            spans and spans[-1].subject
        )

    def _hold(self, event: int, role: Role, tensors: Listing) -> None:
        parcel = Parcel()
        described = parcel.add(tensors, event, role)
        is_small = parcel.size <= _LARGEST_COPY
        if not is_small and not (role is Role.BATCH and all(n.tensor.is_cpu for n in tensors)):
            parcel, described, is_small = Parcel(), [], True
        if is_small:
            parcel.copy()
        description = {
            "event": event,
            "step": self._recorder.step,
            "role": role,
            "tensors": described,
        }
        self._ring.append(_Item(description, generator_states(), parcel, is_small))
        while (
            sum(item.parcel.size for item in self._ring if item.is_copied) > _MOST_BYTES
            or sum(not item.is_copied for item in self._ring) > _LARGE_BATCHES
        ):
            self._ring.popleft()

    def _write(self, step: int, cause: str) -> None:
        whole, batches = Parcel(), []
        for description, rng, parcel, _ in self._ring:
            parcel.copy()
            if _has_arrived(parcel) is None:
                continue
            whole.absorb(parcel)
            batches.append(description | {"rng": whole.encode(rng, description["event"], "rng")})
            whole.copy()
        event = self._recorder.event(Kind.BLACK_BOX, details={"step": step, "cause": cause})
        index = {"event": event, "cause": cause, "batches": batches}
        self._recorder.archive.submit(Purpose.BLACK_BOX, step, index, whole)


def _has_arrived(work: Parcel | Sample) -> bool | None:
    """None if its device has failed."""
    try:
        return work.ready()
    except RuntimeError as error:
        if comes_from_signal_handler(error):
            raise
        return None
