"""Divides a rank's events into training steps. docs/steps.md gives the definition."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise

from tracer.format.reader import Slot
from tracer.format.vocabulary import Kind, Role

from .dropping import dropped_backwards
from .events import Event
from .lookup import Lookup
from .segments import first_updates_of_segments
from .updates import Update, find_updates


class Ending(StrEnum):
    UPDATE = "update"
    SKIPPED = "skipped"  # its gradients were dropped
    BY_HAND = "by hand"  # the weights changed with no optimizer
    TAIL = "tail"  # what follows the last step


@dataclass(eq=False, slots=True)
class Step:
    ending: Ending
    last: Event | None  # the call whose return ends it; the tail has none
    updates: list[Update] = field(default_factory=list)
    number: int = 0
    segment: int = 0  # goes up when a new model is trained with a new optimizer
    events: list[Event] = field(default_factory=list)

    def of_kind(self, *kinds: Kind) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def last_before(self, event: Event, *kinds: Kind) -> Event | None:
        """The latest event of these kinds that began before `event` returned."""
        end = event.last_seq
        for each in reversed(self.events):
            if each.kind in kinds and each.seq < end and each is not event:
                return each
        return None

    def between(self, first: Event, second: Event, *kinds: Kind) -> list[Event]:
        return [
            event for event in self.of_kind(*kinds) if first.last_seq < event.seq < second.last_seq
        ]

    @property
    def learning_rate(self) -> float | None:
        """As applied, of the first parameter group."""
        rates = (group.get("lr") for update in self.updates for group in update.hyperparameters)
        return next((float(rate) for rate in rates if isinstance(rate, int | float)), None)

    @property
    def training_forwards(self) -> list[Event]:
        """Of models, with gradients on, and not a recomputation."""
        forwards = (e for e in self.of_kind(Kind.FORWARD) if e.subject and e.details["grad"])
        return [forward for forward in forwards if not forward.inside(Kind.BACKWARD)]


def divide(events: Sequence[Event]) -> list[Step]:
    """Return the steps and then the tail, which may be empty. Sets each event's `step`."""
    lookup = Lookup(events)
    updates = list(find_updates(events))
    marks = lookup.between(Kind.STEP_MARK)
    steps = _marked_steps(marks, updates) if marks else _inferred_steps(updates, lookup)
    ends = [_end(step) for step in steps]
    steps.append(Step(Ending.TAIL, None))
    for number, step in enumerate(steps):
        step.number = number
    _number_segments(steps, lookup)
    for event in events:
        event.step = bisect.bisect_left(ends, event.seq)
        steps[event.step].events.append(event)
    return steps


def _number_segments(steps: Sequence[Step], lookup: Lookup) -> None:
    updates = [update for step in steps for update in step.updates]
    firsts = {update.call for update in first_updates_of_segments(updates, lookup)}
    segment = 0
    for step in steps:
        if step.updates and step.updates[0].call in firsts:
            segment += 1
        step.segment = segment


def _marked_steps(marks: Sequence[Event], updates: Sequence[Update]) -> list[Step]:
    steps = [Step(Ending.BY_HAND, mark) for mark in marks]
    for update in updates:
        index = bisect.bisect_left(marks, update.call.last_seq, key=lambda mark: mark.seq)
        for step in steps[index : index + 1]:
            step.updates.append(update)
            step.ending = _ending(step.updates)
    return steps


def _inferred_steps(updates: Sequence[Update], lookup: Lookup) -> list[Step]:
    if updates:
        counted = [u for u in updates if not (u.skipped and lookup.repeats_batch(u.call))]
        steps = _steps_with_updates(counted, lookup)
    else:
        steps = [Step(Ending.BY_HAND, backward) for backward in _updates_by_hand(lookup)]
    ends = [update.call for update in updates] + [step.last for step in steps if step.last]
    dropped = dropped_backwards(lookup, ends, updates)
    steps += [Step(Ending.SKIPPED, backward) for backward in dropped]
    steps.sort(key=_end)
    _extend_to_enclosing_calls(steps)
    return steps


def _ending(updates: Sequence[Update]) -> Ending:
    return Ending.SKIPPED if all(update.skipped for update in updates) else Ending.UPDATE


def _end(step: Step) -> int:
    assert step.last is not None
    return step.last.last_seq


def _steps_with_updates(updates: Sequence[Update], lookup: Lookup) -> list[Step]:
    """Updates by different optimizers share a step until one of them comes round again."""
    first_use: dict[str, int] = {}
    last_use: dict[str, int] = {}
    for index, update in enumerate(updates):
        for name in update.optimizers:
            first_use.setdefault(name, index)
            last_use[name] = index

    def takes_over(index: int) -> bool:
        """A new optimizer that replaces the old one, as after a resume."""
        old, new = updates[index - 1], updates[index]
        return (
            all(first_use[name] == index for name in new.optimizers)
            and all(last_use[name] < index for name in current)
            # A GAN's only iteration is no change of optimizer.
            and any(first_use[name] < last_use[name] for name in old.optimizers | new.optimizers)
            and bool(lookup.between(Kind.BACKWARD, old.call.last_seq, new.call.last_seq))
        )

    groups: list[list[Update]] = []
    current: set[str] = set()
    for index, update in enumerate(updates):
        if not groups or current & update.optimizers or takes_over(index):
            groups.append([])
            current.clear()
        groups[-1].append(update)
        current |= update.optimizers
    return [Step(_ending(group), group[-1].call, group) for group in groups]


def _updates_by_hand(lookup: Lookup) -> Iterator[Event]:
    """The backwards after which weights changed."""
    backwards = [event for event in lookup.between(Kind.BACKWARD) if event.succeeded]
    exits = lookup.between(Kind.EXIT)
    weights: dict[Slot, int] = {}
    changed = False
    for previous, backward in pairwise([None, *backwards, None]):
        after = previous.last_seq if previous else -1
        readers = lookup.between(Kind.FORWARD, after, backward.seq if backward else float("inf"))
        readers = readers if backward else [*readers, *exits]
        seen = {r.slot: r.rollup for event in readers for r in event.read_as(Role.WEIGHT)}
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
