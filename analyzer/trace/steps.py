"""Divides a rank's events into training steps. docs/steps.md gives the definition.

Where the program marks its steps, the marks decide. Otherwise a step ends with its last update, or
with a backward pass whose gradients were discarded or applied by hand. All that follows the last
step is the *tail*, which is kept as one more `Step`.
"""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby, takewhile
from typing import overload

from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.events import (
    BackwardEvent,
    Event,
    ForwardEvent,
    KindDetails,
    KindOutcome,
)
from ranktrace._analyzer.trace.skipped_steps import discarded_backwards
from ranktrace._analyzer.trace.training_segments import first_updates_of_segments
from ranktrace._analyzer.trace.updates import Update, find_updates
from ranktrace._tracer.format.reading.reader import ReadingSlot
from ranktrace._tracer.format.step_boundaries import FEWEST_STEPS_BY_HAND, StepGrouper, UpdateFacts
from ranktrace._tracer.format.vocabulary import Kind, Role


class StepEnding(StrEnum):
    """How a step ends. The values appear in JSON and in exported tables."""

    UPDATE = "update"
    SKIPPED = "skipped"  # its gradients were discarded
    BY_HAND = "by hand"  # the weights changed with no optimizer
    TAIL = "tail"  # what follows the last step


@dataclass(eq=False, slots=True)
class Step:
    """One training step of one rank, or the tail."""

    ending: StepEnding
    last: Event | None  # the call whose return ends it; the tail has none
    updates: list[Update] = field(default_factory=list)
    number: int = 0
    segment: int = 0  # goes up when a new model is trained with a new optimizer
    events: list[Event] = field(default_factory=list)  # all that begin in it, callees too

    @overload
    def of_kind(
        self, kind: Kind[KindDetails, KindOutcome], /
    ) -> list[Event[KindDetails, KindOutcome]]: ...

    @overload
    def of_kind(self, kind: Kind, other: Kind, /, *more: Kind) -> list[Event]: ...

    def of_kind(self, /, *kinds: Kind) -> list[Event]:
        """Return the step's events of these kinds, in order."""
        return [event for event in self.events if event.kind in kinds]

    @overload
    def last_before(
        self, event: Event, kind: Kind[KindDetails, KindOutcome], /
    ) -> Event[KindDetails, KindOutcome] | None: ...

    @overload
    def last_before(
        self, event: Event, kind: Kind, other: Kind, /, *more: Kind
    ) -> Event | None: ...

    def last_before(self, event: Event, /, *kinds: Kind) -> Event | None:
        """Return the latest other event of these kinds that began before `event` returned."""
        end = event.last_seq
        latest_first: Iterator[Event] = reversed(self.events)
        for candidate in latest_first:
            if candidate.kind in kinds and candidate.seq < end and candidate is not event:
                return candidate
        return None

    @overload
    def between(
        self, first: Event, second: Event, kind: Kind[KindDetails, KindOutcome], /
    ) -> list[Event[KindDetails, KindOutcome]]: ...

    @overload
    def between(
        self, first: Event, second: Event, kind: Kind, other: Kind, /, *more: Kind
    ) -> list[Event]: ...

    def between(self, first: Event, second: Event, /, *kinds: Kind) -> list[Event]:
        """Return the events of these kinds that began between the returns of two calls."""
        after = first.last_seq
        before = second.last_seq
        return [each for each in self.events if each.kind in kinds and after < each.seq < before]

    @property
    def learning_rate(self) -> float | None:
        """The rate that was applied, of the first parameter group that has it as a number."""
        for update in self.updates:
            for group in update.hyperparameters:
                rate = group.get("lr")
                if isinstance(rate, int | float):
                    return float(rate)
        return None

    @property
    def training_forwards(self) -> list[ForwardEvent]:
        """The forward passes of models with gradients on, other than recomputations."""
        forwards = []
        for forward in self.of_kind(Kind.FORWARD):
            if forward.subject and forward.details["grad"] and not forward.inside(Kind.BACKWARD):
                forwards.append(forward)
        return forwards


def divide_into_steps(events: Sequence[Event]) -> list[Step]:
    """Return the steps and then the tail, which may be empty. This sets each event's `step`."""
    lookup = EventLookup(events)
    updates = list(find_updates(events))
    marks = lookup.between(Kind.STEP_MARK)
    steps = _marked_steps(marks, updates) if marks else _inferred_steps(updates, lookup)
    end_seqs = [_end_seq(step) for step in steps]
    steps.append(Step(StepEnding.TAIL, None))
    for number, step in enumerate(steps):
        step.number = number
    _number_segments(steps, lookup)
    for event in events:
        event.step = bisect.bisect_left(end_seqs, event.seq)
        steps[event.step].events.append(event)
    return steps


def by_segment(steps: Iterable[Step]) -> list[list[Step]]:
    """Split consecutive steps wherever a new model starts to train."""
    return [list(group) for _, group in groupby(steps, key=lambda step: step.segment)]


# Where steps end


def _marked_steps(marks: Sequence[Event], updates: Sequence[Update]) -> list[Step]:
    steps = [Step(StepEnding.BY_HAND, mark) for mark in marks]
    for update in updates:
        index = bisect.bisect_left(marks, update.call.last_seq, key=lambda mark: mark.seq)
        if index < len(steps):  # else it is in the tail
            step = steps[index]
            step.updates.append(update)
            step.ending = _ending_of(step.updates)
    return steps


def _inferred_steps(updates: Sequence[Update], lookup: EventLookup) -> list[Step]:
    if updates:
        counted = [update for update in updates if not _is_retried(update, lookup)]
        steps = _steps_before_optimizer(updates[0], lookup) + _steps_with_updates(counted, lookup)
    else:
        steps = [Step(StepEnding.BY_HAND, backward) for backward in _applied_by_hand(lookup)]
    known_ends = [update.call for update in updates] + [step.last for step in steps if step.last]
    for backward in discarded_backwards(lookup, known_ends, updates):
        steps.append(Step(StepEnding.SKIPPED, backward))
    steps.sort(key=_end_seq)
    _extend_to_enclosing_calls(steps)
    return steps


def _is_retried(update: Update, lookup: EventLookup) -> bool:
    """Return whether a loss scaler skipped an update, and the same batch is tried again."""
    return update.skipped and lookup.repeats_batch(update.call)


def _ending_of(updates: Sequence[Update]) -> StepEnding:
    return StepEnding.SKIPPED if all(update.skipped for update in updates) else StepEnding.UPDATE


def _end_seq(step: Step) -> int:
    assert step.last is not None
    return step.last.last_seq


def _follows_new_optimizer(backwards: Iterable[BackwardEvent]) -> bool:
    return any(backward.details.get("new_optimizer") for backward in backwards)


def _steps_with_updates(updates: Sequence[Update], lookup: EventLookup) -> list[Step]:
    grouper = StepGrouper()
    sizes: list[int] = []  # how many updates each step has
    used_optimizers: set[str] = set()
    after = -1
    for update in updates:
        before = update.call.last_seq
        backwards = lookup.between(Kind.BACKWARD, after, before)
        is_first_use = not update.optimizers & used_optimizers
        facts = UpdateFacts(
            update.optimizers,
            follows_backward=bool(backwards),
            follows_batch=bool(lookup.between(Kind.BATCH, after, before)),
            is_new_optimizer=is_first_use and _follows_new_optimizer(backwards),
        )
        sizes += grouper.add(facts)
        used_optimizers |= update.optimizers
        after = before
    sizes += map(len, grouper.steps_if_ended())

    steps = []
    start = 0
    for size in sizes:
        own = list(updates[start : start + size])
        steps.append(Step(_ending_of(own), own[-1].call, own))
        start += size
    return steps


def _steps_before_optimizer(first: Update, lookup: EventLookup) -> list[Step]:
    """Return the steps of a program that updates by hand at first, and makes an optimizer later."""
    backwards = lookup.between(Kind.BACKWARD, -1, first.call.last_seq)
    with_optimizer = [backward for backward in backwards if backward.details.get("new_optimizer")]
    if not with_optimizer or with_optimizer[0] is backwards[0]:
        return []
    limit = with_optimizer[0].seq
    by_hand = list(takewhile(lambda backward: backward.seq < limit, _applied_by_hand(lookup)))
    if len(by_hand) < FEWEST_STEPS_BY_HAND:
        return []
    return [Step(StepEnding.BY_HAND, backward) for backward in by_hand]


def _applied_by_hand(lookup: EventLookup) -> Iterator[Event]:
    """Yield the backward passes after which weights changed."""
    backwards = [backward for backward in lookup.between(Kind.BACKWARD) if backward.succeeded]
    if not backwards:
        return
    exits = lookup.between(Kind.EXIT)
    ended_normally = bool(exits) and not lookup.between(Kind.EXCEPTION)
    known = _weights_at(lookup.between(Kind.FORWARD, -1, backwards[0].seq))
    changed = False
    for index, backward in enumerate(backwards):
        is_last = index == len(backwards) - 1
        if is_last:
            seen = _weights_at([*lookup.between(Kind.FORWARD, backward.last_seq), *exits])
        else:
            next_seq = backwards[index + 1].seq
            seen = _weights_at(lookup.between(Kind.FORWARD, backward.last_seq, next_seq))
        # A model that was freed before the exit shows nothing: its last step was like the others.
        was_freed = is_last and ended_normally and not seen
        if not was_freed:
            changed = any(known.get(slot, rollup) != rollup for slot, rollup in seen.items())
        known |= seen
        if changed:
            yield backward


def _weights_at(events: Iterable[Event]) -> dict[ReadingSlot, int]:
    """Return the hash of each model's weights, as the last of these events read them."""
    weights = {}
    for event in events:
        for reading in event.readings_of(Role.WEIGHT):
            weights[reading.slot] = reading.rollup
    return weights


def _extend_to_enclosing_calls(steps: Sequence[Step]) -> None:
    """An update inside a backward pass ends its step when that backward pass returns."""
    for index, step in enumerate(steps):
        assert step.last is not None
        limit = _end_seq(steps[index + 1]) if index + 1 < len(steps) else math.inf
        for call in list(step.last.ancestors()):
            if call.end_seq is not None and call.end_seq < limit:
                step.last = call


# Segments


def _number_segments(steps: Sequence[Step], lookup: EventLookup) -> None:
    updates = []
    for step in steps:
        updates += step.updates
    first_calls = {update.call for update in first_updates_of_segments(updates, lookup)}
    segment = 0
    undecided: list[Step] = []  # the steps without an update since the last that had one
    for step in steps:
        step.segment = segment
        if not step.updates:
            undecided.append(step)
            continue
        if step.updates[0].call in first_calls:
            segment += 1
            for member in _from_new_optimizer_on([*undecided, step], lookup):
                member.segment = segment
        undecided = []


def _from_new_optimizer_on(steps: list[Step], lookup: EventLookup) -> list[Step]:
    """Leave out the steps from before the new optimizer, such as a fold's last batches."""
    for index in range(1, len(steps)):
        backwards = lookup.between(
            Kind.BACKWARD, _end_seq(steps[index - 1]), _end_seq(steps[index])
        )
        if _follows_new_optimizer(backwards):
            return steps[index:]
    return steps
