"""Leaves out the large readings of most steps, where a device has no kernel to take them quickly.

torch's operators need some 80 launches for each million numbers, so a step in which all is read can
take twenty times as long. Which steps those are depends on their numbers alone. So all ranks, a
replay and another run read the same ones, and can be compared there.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ranktrace._tracer.fingerprint.deferred import MOST_COPIED_BYTES
from ranktrace._tracer.format.event_details import PauseDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

if TYPE_CHECKING:
    from ranktrace._tracer.runtime.recorder import Recorder

_FIRST_STEPS = 4  # most faults show from the start, and some rules need a few steps to be sure
# Later steps are read in pairs, since rules compare an update with the step that follows it.
_EARLY_PAIRS = (64, 512)
_STEPS_BETWEEN_PAIRS = 2048  # two steps of twenty times the usual length then cost 2%
DESCRIPTION = (
    f"the first {_FIRST_STEPS} steps, then two at {_EARLY_PAIRS[0]}, at {_EARLY_PAIRS[1]} and at "
    f"each multiple of {_STEPS_BETWEEN_PAIRS}"
)

# These are read in every step, if they lie on the host or are small enough to be copied there.
_ROLES_OF_EVERY_STEP = frozenset(
    {
        Role.BATCH,
        Role.INPUT,
        Role.LOGGED,
        Role.LOSS,
        Role.LOSS_SCALE,
        Role.GRADIENT_NORM,
        Role.HYPERPARAMETER,
        Role.METRIC,
    }
)


def is_read_in_full(step: int) -> bool:
    """Return whether all readings of a step are taken, even without the kernel."""
    first_of_pair = step - step % 2
    is_in_pair = first_of_pair in _EARLY_PAIRS or first_of_pair % _STEPS_BETWEEN_PAIRS == 0
    return step < _FIRST_STEPS or is_in_pair


class ReadSchedule:
    """Says which readings to leave out. The steps that lack some are inside a `pause` event."""

    def __init__(self, recorder: "Recorder") -> None:
        self.obstacle = ""  # why a device has no kernel; while there is none, everything is read
        self._recorder = recorder
        self._pause: Span | None = None

    def enter_step(self) -> None:
        """Begin or end the pause, at a step boundary."""
        if not self._is_step_reduced():
            self.end_pause()
        elif self._pause is None:
            self._pause = self._recorder.span(Kind.PAUSE, details=PauseDetails(cause=self.obstacle))

    def end_pause(self) -> None:
        """Read everything from now until the next step."""
        pause, self._pause = self._pause, None
        if pause is not None:
            pause.end()

    def leaves_out(self, role: Role, tensors: Iterable[NamedTensor] = ()) -> bool:
        """Return whether a reading is not to be taken now."""
        if self._pause is None:
            return False
        if self._is_watched_by_a_replay():
            self.end_pause()
            return False
        if role not in _ROLES_OF_EVERY_STEP:
            return True
        with MetadataUnobserved():
            return any(map(_is_slow_to_read, tensors))

    def _is_step_reduced(self) -> bool:
        recorder = self._recorder
        if not self.obstacle or recorder.is_muted or is_read_in_full(recorder.step):
            return False
        if recorder.records_submodules or recorder.kept or self._is_watched_by_a_replay():
            return False
        # Without an optimizer or marks, only the readings of weights tell where steps end.
        return bool(recorder.counter.updates or recorder.counts[Kind.STEP_MARK, Phase.INSTANT])

    def _is_watched_by_a_replay(self) -> bool:
        return bool(self._recorder.counts[Kind.WATCH, Phase.INSTANT])


def _is_slow_to_read(named: NamedTensor) -> bool:
    tensor = named.tensor
    return not tensor.is_cpu and tensor.numel() * tensor.itemsize > MOST_COPIED_BYTES
