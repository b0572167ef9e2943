"""In which steps each weight or buffer of a rank was trained, or changed in some other way.

`trained-parameters-changed` compares this between a run and a good run.
"""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.compare.match_parameters import first_readings
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

_VALUE_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.BUFFER, Role.UPDATED_BUFFER)


@dataclass
class TrainedTensors:
    """What happened to each tensor of one rank, under the current run's names."""

    # The steps whose updates the trace holds in detail.
    update_steps: list[int] = field(default_factory=list)
    in_optimizer: set[TensorKey] = field(default_factory=set)
    # The sharded tensors of which this rank holds no element.
    empty_shards: set[TensorKey] = field(default_factory=set)
    # The tensors that had a gradient at some update, even one of zeros.
    with_gradient: set[TensorKey] = field(default_factory=set)
    # The steps in which each tensor was updated with a nonzero gradient.
    trained_in: dict[TensorKey, set[int]] = field(default_factory=dict)
    # The first step that changed each tensor's value, and the last whose result was read.
    first_change: dict[TensorKey, int] = field(default_factory=dict)
    last_read: dict[TensorKey, int] = field(default_factory=dict)
    # The tensors that are frozen in the end, each with the event that says so.
    frozen_by: dict[TensorKey, Event] = field(default_factory=dict)

    def first_step_of(self, key: TensorKey) -> int:
        """Return the step in which a tensor was first trained, or else first changed."""
        if key in self.trained_in:
            return min(self.trained_in[key])
        return self.first_change.get(key, 0)

    def is_trained_in_every_step(self, key: TensorKey) -> bool:
        """Return whether every update gave a tensor a nonzero gradient."""
        return self.trained_in.get(key) == set(self.update_steps)

    def steps_after_training(self, key: TensorKey) -> list[int]:
        """Return the update steps after the last in which a tensor was trained."""
        return self.update_steps[bisect(self.update_steps, max(self.trained_in[key])) :]

    @property
    def has_sporadic_gradients(self) -> bool:
        """Whether some tensor's training pauses and goes on, as when data is routed to experts."""
        for steps in self.trained_in.values():
            first = bisect(self.update_steps, min(steps))
            last = bisect(self.update_steps, max(steps))
            updates_spanned = last - first + 1
            if updates_spanned > len(steps):
                return True
        return False


@cached
def trained_tensors(matched: MatchedRank) -> TrainedTensors:
    """Return what happened to each tensor of a rank."""
    trained = TrainedTensors()
    _add_updates(trained, matched)
    for key, (tensor, _) in first_readings(matched.rank, Role.UPDATED_WEIGHT).items():
        if 0 in tensor.layout["shape"]:
            trained.empty_shards.add(matched.key(key))
    for series in _value_series(matched):
        _add_value_changes(trained, matched, series)
    _add_freezing(trained, matched)
    return trained


def _add_updates(trained: TrainedTensors, matched: MatchedRank) -> None:
    # Most updates touch the same sets of tensors, so each combination is translated only once.
    steps_by_sets: dict[tuple[frozenset[TensorKey], ...], list[int]] = defaultdict(list)
    for effect in update_effects(matched.rank):
        sets = (effect.held, effect.with_gradient, effect.with_nonzero_gradient)
        steps_by_sets[sets].append(effect.update.step)
    all_steps: set[int] = set()
    for (held, with_gradient, with_nonzero_gradient), steps in steps_by_sets.items():
        all_steps.update(steps)
        trained.in_optimizer.update(map(matched.key, held))
        trained.with_gradient.update(map(matched.key, with_gradient))
        for key in with_nonzero_gradient:
            trained.trained_in.setdefault(matched.key(key), set()).update(steps)
    trained.update_steps = sorted(all_steps)


class _ValuesAfterStep(NamedTuple):
    step: int  # whose result the reading shows; -1 for the initial values
    reading: Reading


def _value_series(matched: MatchedRank) -> list[list[_ValuesAfterStep]]:
    """Group the readings of weights and buffers into series that can be compared by hash.

    FSDP gathers and shards a tensor by turns, so each series keeps to one layout.
    """
    series: dict[object, list[_ValuesAfterStep]] = defaultdict(list)
    for event in matched.rank.events:
        # Any event but the update itself sees the values that the previous step left.
        step = event.step if event.kind == Kind.OPTIMIZER_STEP else event.step - 1
        for reading in event.readings:
            if reading.role not in _VALUE_ROLES:
                continue
            if event.kind != Kind.EXIT:
                read_by = event.subject
            elif _has_first_layouts(matched, event, reading):
                read_by = reading.owner  # so that it continues the series of the forward passes
            else:
                continue
            same_tensors = (reading.slot, reading.count)
            series[same_tensors, read_by].append(_ValuesAfterStep(step, reading))
    return list(series.values())


def _has_first_layouts(matched: MatchedRank, event: Event, reading: Reading) -> bool:
    """Return whether a reading's tensors are laid out as when they were first read."""
    first = matched.weights if reading.role == Role.WEIGHT else matched.buffers
    for own_key, tensor in event.tensors(reading.role, reading.owner).items():
        key = matched.key(own_key)
        if key not in first or first[key].tensor.layout != tensor.layout:
            return False
    return True


def _add_value_changes(
    trained: TrainedTensors, matched: MatchedRank, series: list[_ValuesAfterStep]
) -> None:
    if len(series) < 2:
        return
    unchanged = series[0].reading.column("hash")
    for key in map(matched.key, unchanged):
        trained.last_read[key] = max(trained.last_read.get(key, -1), series[-1].step)
    rollup = series[0].reading.rollup
    for step, reading in series[1:]:
        if not unchanged or reading.rollup == rollup:
            continue
        rollup = reading.rollup
        hashes = reading.column("hash")
        changed = [key for key, initial in unchanged.items() if hashes.get(key, initial) != initial]
        for own_key in changed:
            del unchanged[own_key]
            key = matched.key(own_key)
            earliest = min(trained.first_change.get(key, step), step)
            trained.first_change[key] = max(earliest, 0)


def _add_freezing(trained: TrainedTensors, matched: MatchedRank) -> None:
    for event in matched.rank.events:
        if is_kind(event, Kind.MODEL):
            for name in event.details["frozen"]:
                trained.frozen_by[matched.key((event.subject, name))] = event
        elif is_kind(event, Kind.PARAMETERS_CHANGED):
            for name in event.details["names"]:
                key = matched.key((event.subject, name))
                if event.details["change"].startswith("frozen"):
                    trained.frozen_by[key] = event
                else:
                    trained.frozen_by.pop(key, None)
