"""Decides how many samples of a call are read, so that the cost of a long run stays bounded.

Each place in the program has a budget of its own. So a validation that first runs after a day is
read as fully as the first steps of training were.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.recorder import Recorder

# With 4,096 trained and 1,024 evaluated samples of 50,000, equal datasets share about 80.
_SAMPLES_PER_PLACE = 4096
_CALLS_PER_PLACE = 128
_SAMPLES_PER_PASS = 1024
_CALLS_PER_PASS = 32
# A long step is read thinly after that, since a loop without a loader may go on to other data.
_CALLS_BETWEEN_THIN_READS = 8
_SAMPLES_OF_A_THIN_READ = 16
_MAX_CALLS_PER_STEP = 1024
# Statistics take longer than hashes, and need fewer samples.
_MEASURED_CALLS = 8  # in each of a place's first steps
_MEASURED_STEPS = 8
_STEPS_BETWEEN_MEASUREMENTS = 16
# Each fold or resume gets a new budget. Some programs make an optimizer in every step.
_MAX_RENEWALS = 12


@dataclass
class _Place:
    """What has been read at one place."""

    samples: int = 0
    calls: int = 0
    step: int = -1  # of its latest call
    steps: int = 0  # in which it was called
    is_step_read: bool = False
    calls_in_step: int = 0
    loader_passes: int = 0  # that had begun, in the whole process, at its latest call
    samples_in_pass: int = 0
    calls_in_pass: int = 0

    def begin_step(self, step: int) -> None:
        self.step = step
        self.steps += 1
        self.calls_in_step = 0
        has_budget = self.samples < _SAMPLES_PER_PLACE and self.calls < _CALLS_PER_PLACE
        # Ever rarer steps show whether the data is still the same.
        self.is_step_read = has_budget or self.steps.bit_count() == 1


class SampleBudget:
    """The budgets of all places that one probe observes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._places: dict[Hashable, _Place] = {}
        recorder.hooks.on_trace_opened.append(self._places.clear)

    def allowance(self, key: Hashable) -> int:
        """Count a call at a place, and return how many of its samples may be read."""
        recorder = self._recorder
        if recorder.pauses or recorder.is_muted:
            return 0
        place = self._place(key)
        is_new_step = place.step != recorder.step
        if is_new_step:
            place.begin_step(recorder.step)
        place.calls_in_step += 1
        if not place.is_step_read or place.calls_in_step > _MAX_CALLS_PER_STEP:
            return 0

        loader_passes = recorder.counts[Kind.LOADER_PASS, Phase.INSTANT]
        if is_new_step or loader_passes != place.loader_passes:
            place.loader_passes = loader_passes
            place.samples_in_pass = 0
            place.calls_in_pass = 0
        place.calls_in_pass += 1
        if place.samples_in_pass < _SAMPLES_PER_PASS and place.calls_in_pass <= _CALLS_PER_PASS:
            return _SAMPLES_PER_PASS - place.samples_in_pass
        if place.calls_in_pass % _CALLS_BETWEEN_THIN_READS == 0:
            return _SAMPLES_OF_A_THIN_READ
        return 0

    def wants_statistics(self, key: Hashable) -> bool:
        """Return whether the call that was just allowed gets statistics besides its hashes."""
        place = self._place(key)
        is_due = place.steps <= _MEASURED_STEPS or place.steps % _STEPS_BETWEEN_MEASUREMENTS == 0
        is_spread_out = place.calls_in_pass % _CALLS_BETWEEN_THIN_READS == 0  # as for sorted data
        return is_due and (place.calls_in_pass <= _MEASURED_CALLS or is_spread_out)

    def spend(self, key: Hashable, samples: int) -> None:
        """Count the samples that were read of the call that was just allowed."""
        place = self._place(key)
        place.calls += 1
        place.samples += samples
        place.samples_in_pass += samples

    def _place(self, key: Hashable) -> _Place:
        optimizers = self._recorder.counts[Kind.OPTIMIZER, Phase.INSTANT]
        # The first optimizer is introduced only at the end of step 0.
        renewals = min(max(optimizers - 1, 0), _MAX_RENEWALS)
        place = self._places.get((key, renewals))
        if place is None:
            place = self._places[key, renewals] = _Place()
        return place
