"""Divides a rank's events into training steps. docs/steps.md gives the definition."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, groupby, pairwise, takewhile
from typing import overload

from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.events import Event, ForwardEvent, KindDetails, KindOutcome
from ranktrace._analyzer.trace.skipped_steps import dropped_backwards
from ranktrace._analyzer.trace.training_segments import first_updates_of_segments
from ranktrace._analyzer.trace.updates import Update, find_updates
from ranktrace._tracer.format.reading.reader import ReadingSlot
from ranktrace._tracer.format.step_boundaries import FEWEST_STEPS_BY_HAND, StepGrouper, UpdateFacts
from ranktrace._tracer.format.vocabulary import Kind, Role


class StepEnding(StrEnum):
    UPDATE = "update"
    SKIPPED = "skipped"  # its gradients were dropped
    BY_HAND = "by hand"  # the weights changed with no optimizer
    TAIL = "tail"  # what follows the last step


@dataclass(eq=False, slots=True)
class Step:
    ending: StepEnding
    last: Event | None  # the call whose return ends it; the tail has none
    updates: list[Update] = field(default_factory=list)
    number: int = 0
    segment: int = 0  # goes up when a new model is trained with a new optimizer
    events: list[Event] = field(default_factory=list)

    @overload
    def of_kind(
        self, kind: Kind[KindDetails, KindOutcome], /
    ) -> list[Event[KindDetails, KindOutcome]]: ...

    @overload
    def of_kind(self, kind: Kind, other: Kind, /, *more: Kind) -> list[Event]: ...

    def of_kind(self, /, *kinds: Kind) -> list[Event]:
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
        """The latest event of these kinds that began before `event` returned."""
        end = event.last_seq
        latest_first: Iterator[Event] = reversed(self.events)
        for each in latest_first:
            if each.kind in kinds and each.seq < end and each is not event:
                return each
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
        return [
            event for event in self.of_kind(*kinds) if first.last_seq < event.seq < second.last_seq
        ]

    @property
    def learning_rate(self) -> float | None:
        """As applied, of the first parameter group."""
        rates = (group.get("lr") for update in self.updates for group in update.hyperparameters)
        return next((float(rate) for rate in rates if isinstance(rate, int | float)), None)

    @property
    def training_forwards(self) -> list[ForwardEvent]:
        """Of models, with gradients on, and not a recomputation."""
        forwards = (e for e in self.of_kind(Kind.FORWARD) if e.subject and e.details["grad"])
        return [forward for forward in forwards if not forward.inside(Kind.BACKWARD)]


def divide_into_steps(events: Sequence[Event]) -> list[Step]:
    """Return the steps and then the tail, which may be empty. Sets each event's `step`."""
    lookup = EventLookup(events)
    updates = list(find_updates(events))
    marks = lookup.between(Kind.STEP_MARK)
    steps = _marked_steps(marks, updates) if marks else _inferred_steps(updates, lookup)
    ends = [_end(step) for step in steps]
    steps.append(Step(StepEnding.TAIL, None))
    for number, step in enumerate(steps):
        step.number = number
    _number_segments(steps, lookup)
    for event in events:
        event.step = bisect.bisect_left(ends, event.seq)
        steps[event.step].events.append(event)
    return steps


def by_segment(steps: Iterable[Step]) -> list[list[Step]]:
    return [list(group) for _, group in groupby(steps, key=lambda step: step.segment)]


def _number_segments(steps: Sequence[Step], lookup: EventLookup) -> None:
    updates = [update for step in steps for update in step.updates]
    firsts = {update.call for update in first_updates_of_segments(updates, lookup)}
    firsts &= {step.updates[0].call for step in steps if step.updates}
    segment = 0
    waiting: list[Step] = []  # without an update, since the last step that had one
    for step in steps:
        step.segment = segment
        if not step.updates:
            waiting.append(step)
            continue
        if step.updates[0].call in firsts:
            segment += 1
            for each in _without_leftovers([*waiting, step], lookup):
                each.segment = segment
        waiting = []


def _without_leftovers(steps: list[Step], lookup: EventLookup) -> list[Step]:
    """Leave out backward passes from before the new optimizer, such as a fold's last batches."""
    for index in range(1, len(steps)):
        backwards = lookup.between(Kind.BACKWARD, _end(steps[index - 1]), _end(steps[index]))
        if any(backward.details.get("new_optimizer") for backward in backwards):
            return steps[index:]
    return steps


def _marked_steps(marks: Sequence[Event], updates: Sequence[Update]) -> list[Step]:
    steps = [Step(StepEnding.BY_HAND, mark) for mark in marks]
    for update in updates:
        index = bisect.bisect_left(marks, update.call.last_seq, key=lambda mark: mark.seq)
        for step in steps[index : index + 1]:
            step.updates.append(update)
            step.ending = _ending(step.updates)
    return steps


def _inferred_steps(updates: Sequence[Update], lookup: EventLookup) -> list[Step]:
    if updates:
        counted = [u for u in updates if not (u.skipped and lookup.repeats_batch(u.call))]
        steps = _steps_before_optimizer(updates[0], lookup) + _steps_with_updates(counted, lookup)
    else:
        steps = [Step(StepEnding.BY_HAND, backward) for backward in _updates_by_hand(lookup)]
    ends = [update.call for update in updates] + [step.last for step in steps if step.last]
    dropped = dropped_backwards(lookup, ends, updates)
    steps += [Step(StepEnding.SKIPPED, backward) for backward in dropped]
    steps.sort(key=_end)
    _extend_to_enclosing_calls(steps)
    return steps


def _ending(updates: Sequence[Update]) -> StepEnding:
    return StepEnding.SKIPPED if all(update.skipped for update in updates) else StepEnding.UPDATE


def _end(step: Step) -> int:
    assert step.last is not None
    return step.last.last_seq


def _steps_with_updates(updates: Sequence[Update], lookup: EventLookup) -> list[Step]:
    rounds, sizes = StepGrouper(), []
    used: set[str] = set()
    after = -1
    for update in updates:
        before = update.call.last_seq
        backwards = lookup.between(Kind.BACKWARD, after, before)
        is_constructed = any(each.details.get("new_optimizer") for each in backwards)
        turn = UpdateFacts(
            update.optimizers,
            follows_backward=bool(backwards),
            follows_batch=bool(lookup.between(Kind.BATCH, after, before)),
            is_new_optimizer=is_constructed and not update.optimizers & used,
        )
        sizes += rounds.add(turn)
        used |= update.optimizers
        after = before
    sizes += map(len, rounds.as_if_ended())
    groups = [list(updates[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=0))]
    return [Step(_ending(group), group[-1].call, group) for group in groups]


def _steps_before_optimizer(first: Update, lookup: EventLookup) -> list[Step]:
    """Of a program that updates by hand at first, and constructs an optimizer later."""
    backwards = lookup.between(Kind.BACKWARD, -1, first.call.last_seq)
    start = next((each for each in backwards if each.details.get("new_optimizer")), None)
    if start is None or start is backwards[0]:
        return []
    by_hand = list(takewhile(lambda each: each.seq < start.seq, _updates_by_hand(lookup)))
    if len(by_hand) < FEWEST_STEPS_BY_HAND:
        return []
    return [Step(StepEnding.BY_HAND, backward) for backward in by_hand]


def _updates_by_hand(lookup: EventLookup) -> Iterator[Event]:
    """The backwards after which weights changed."""
    backwards = [event for event in lookup.between(Kind.BACKWARD) if event.succeeded]
    exits = lookup.between(Kind.EXIT)
    weights: dict[ReadingSlot, int] = {}
    changed = False
    for previous, backward in pairwise([None, *backwards, None]):
        after = previous.last_seq if previous else -1
        readers: Sequence[Event] = lookup.between(
            Kind.FORWARD, after, backward.seq if backward else float("inf")
        )
        readers = readers if backward else [*readers, *exits]
        seen = {r.slot: r.rollup for event in readers for r in event.readings_of(Role.WEIGHT)}
        # A model that was freed before the exit shows nothing: its last step was like the others.
        if seen or backward or not exits or lookup.between(Kind.EXCEPTION):
            changed = any(weights.get(slot, rollup) != rollup for slot, rollup in seen.items())
        weights |= seen
        if previous and changed:
            yield previous


def _extend_to_enclosing_calls(steps: Sequence[Step]) -> None:
    """An update inside a backward ends its step when that backward returns."""
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        assert step.last is not None
        limit = _end(following) if following else float("inf")
        for call in list(step.last.ancestors()):
            if call.end_seq is not None and call.end_seq < limit:
                step.last = call
