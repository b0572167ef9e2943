"""Divides a rank's events into training steps. docs/steps.md gives the definition."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise

from tracer.format.reader import Slot
from tracer.format.vocabulary import Kind, Role

from .events import Event
from .sketches import fit, sketch_of
from .updates import Update, find_updates

_MORE_THAN_ROUNDING = 0.02


class Ending(StrEnum):
    UPDATE = "update"
    SKIPPED = "skipped"  # its gradients were dropped
    BY_HAND = "by hand"  # the weights changed with no optimizer
    TAIL = "tail"  # what follows the last step


@dataclass(eq=False)
class Step:
    ending: Ending
    last: Event | None  # the call whose return ends it; the tail has none
    updates: list[Update] = field(default_factory=list)
    number: int = 0
    events: list[Event] = field(default_factory=list)

    def of_kind(self, *kinds: Kind) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def last_before(self, event: Event, *kinds: Kind) -> Event | None:
        """The latest event of these kinds that began before `event` returned."""
        earlier = (e for e in reversed(self.events) if e.seq < event.last_seq and e is not event)
        return next((each for each in earlier if each.kind in kinds), None)

    def between(self, first: Event, second: Event, *kinds: Kind) -> list[Event]:
        return [
            event for event in self.of_kind(*kinds) if first.last_seq < event.seq < second.last_seq
        ]

    @property
    def training_forwards(self) -> list[Event]:
        """Of models, with gradients on, and not a recomputation."""
        forwards = (e for e in self.of_kind(Kind.FORWARD) if e.subject and e.details["grad"])
        return [forward for forward in forwards if not forward.inside(Kind.BACKWARD)]


def divide(events: Sequence[Event]) -> list[Step]:
    """Return the steps and then the tail, which may be empty. Sets each event's `step`."""
    timeline = _Timeline(events)
    updates = list(find_updates(events))
    marks = timeline.between(Kind.STEP_MARK)
    steps = _marked_steps(marks, updates) if marks else _inferred_steps(updates, timeline)
    ends = [_end(step) for step in steps]
    steps.append(Step(Ending.TAIL, None))
    for number, step in enumerate(steps):
        step.number = number
    for event in events:
        event.step = bisect.bisect_left(ends, event.seq)
        steps[event.step].events.append(event)
    return steps


def _marked_steps(marks: Sequence[Event], updates: Sequence[Update]) -> list[Step]:
    steps = [Step(Ending.BY_HAND, mark) for mark in marks]
    for update in updates:
        index = bisect.bisect_left(marks, update.call.last_seq, key=lambda mark: mark.seq)
        for step in steps[index : index + 1]:
            step.updates.append(update)
            step.ending = _ending(step.updates)
    return steps


def _inferred_steps(updates: Sequence[Update], timeline: "_Timeline") -> list[Step]:
    if updates:
        counted = [u for u in updates if not (u.skipped and timeline.repeats_batch(u.call))]
        steps = _steps_with_updates(counted, timeline)
    else:
        steps = [Step(Ending.BY_HAND, backward) for backward in _updates_by_hand(timeline)]
    ends = [update.call for update in updates] + [step.last for step in steps if step.last]
    dropped = _dropped_backwards(timeline, ends, updates)
    steps += [Step(Ending.SKIPPED, backward) for backward in dropped]
    steps.sort(key=_end)
    _extend_to_enclosing_calls(steps)
    return steps


def _ending(updates: Sequence[Update]) -> Ending:
    return Ending.SKIPPED if all(update.skipped for update in updates) else Ending.UPDATE


def _end(step: Step) -> int:
    assert step.last is not None
    return step.last.last_seq


class _Timeline:
    def __init__(self, events: Sequence[Event]) -> None:
        self._by_kind: dict[str, list[Event]] = {}
        for event in events:
            self._by_kind.setdefault(event.kind, []).append(event)

    def between(self, kind: Kind, after: float = -1, before: float = float("inf")) -> list[Event]:
        events = self._by_kind.get(kind, [])
        start = bisect.bisect_right(events, after, key=lambda event: event.seq)
        return events[start : bisect.bisect_left(events, before, key=lambda event: event.seq)]

    def neighbour(self, kind: Kind, seq: int, offset: int) -> Event | None:
        """Offset 0 is the first event of the kind from `seq` on, and -1 the last one before."""
        events = self._by_kind.get(kind, [])
        index = bisect.bisect_left(events, seq, key=lambda event: event.seq) + offset
        return events[index] if 0 <= index < len(events) else None

    def repeats_batch(self, event: Event) -> bool:
        """Whether the backward after `event` works on the batch of the one that it ends."""
        before, this, following = (
            self.neighbour(Kind.BACKWARD, event.last_seq + 1, offset) for offset in (-2, -1, 0)
        )
        if this is None or following is None:
            return False
        if self.between(Kind.BATCH, this.seq, following.seq):
            return False
        first = self._first_input(before.seq if before else -1, this.seq)
        second = self._first_input(this.seq, following.seq)
        if first is None or second is None:
            return first is not None  # a second backward through one forward
        return first == second

    def moves_weights(self, backward: Event, following: Event) -> bool:
        """Whether the models that got gradients have changed by the next backward, as in SAM."""
        previous = self.neighbour(Kind.BACKWARD, backward.seq, -1)
        models = {reading.owner for reading in backward.read_as(Role.GRADIENT)}
        before, after = (
            {
                reading.slot: reading.rollup
                for forward in self.between(Kind.FORWARD, start, end)
                for reading in forward.read_as(Role.WEIGHT)
                if reading.owner in models
            }
            for start, end in pairwise(
                (previous.seq if previous else -1, backward.seq, following.seq)
            )
        )
        return any(before.get(slot, rollup) != rollup for slot, rollup in after.items())

    def _first_input(self, after: int, before: int) -> list[int] | None:
        for forward in self.between(Kind.FORWARD, after, before):
            if forward.details["grad"] and (inputs := forward.read_as(Role.INPUT)):
                return [reading.rollup for reading in inputs]
        return None


def _steps_with_updates(updates: Sequence[Update], timeline: _Timeline) -> list[Step]:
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
            and bool(timeline.between(Kind.BACKWARD, old.call.last_seq, new.call.last_seq))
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


def _updates_by_hand(timeline: _Timeline) -> Iterator[Event]:
    """The backwards after which weights changed."""
    backwards = [event for event in timeline.between(Kind.BACKWARD) if event.succeeded]
    exits = timeline.between(Kind.EXIT)
    weights: dict[Slot, int] = {}
    changed = False
    for previous, backward in pairwise([None, *backwards, None]):
        after = previous.last_seq if previous else -1
        readers = timeline.between(Kind.FORWARD, after, backward.seq if backward else float("inf"))
        readers += [] if backward else exits
        seen = {r.slot: r.rollup for event in readers for r in event.read_as(Role.WEIGHT)}
        # A model that was freed before the exit shows nothing: its last step was like the others.
        if seen or backward or not exits or timeline.between(Kind.EXCEPTION):
            changed = any(weights.get(slot, rollup) != rollup for slot, rollup in seen.items())
        weights |= seen
        if previous and changed:
            yield previous


def _dropped_backwards(
    timeline: _Timeline, step_ends: Sequence[Event], updates: Sequence[Update]
) -> Iterator[Event]:
    """Backwards whose gradients nothing used, and that a new batch followed."""
    ends = sorted(event.last_seq for event in step_ends)
    reaches_inputs = {graph.stack: _reaches_inputs(graph) for graph in timeline.between(Kind.GRAPH)}
    since = -1
    for backward, following in pairwise(timeline.between(Kind.BACKWARD)):
        index = bisect.bisect_left(ends, backward.seq)
        since = max(since, ends[index - 1]) if index else since
        was_used = index < len(ends) and ends[index] < following.seq
        if was_used or backward.inside(Kind.OPTIMIZER_STEP):
            continue
        if not _lost_its_gradients(backward, following, timeline):
            continue
        index = bisect.bisect_left(updates, backward.seq, key=lambda each: each.call.last_seq)
        update = updates[index] if index < len(updates) else None
        final = timeline.neighbour(Kind.BACKWARD, update.call.last_seq, -1) if update else None
        is_like_final = final is not None and final.stack == backward.stack
        if not is_like_final or reaches_inputs.get(backward.stack, True):
            # Inputs derived from one batch, as in adversarial training, are not a new batch.
            has_loader = timeline.between(Kind.BATCH, since, backward.seq)
            if has_loader and not timeline.between(Kind.BATCH, backward.seq, following.seq):
                continue
            if final and not is_like_final and reaches_inputs.get(backward.stack):
                continue
        is_put_to_use = (update and final) and (
            timeline.moves_weights(backward, following) or _blends(update, final, timeline)
        )
        if is_put_to_use and not backward.nonfinite(Role.GRADIENT):
            continue
        if not timeline.repeats_batch(backward):
            since = backward.last_seq
            yield backward


def _reaches_inputs(graph: Event) -> bool:
    """Whether a backward also gives a gradient to something that is no model's parameter."""
    return any("edges" not in node and "parameter" not in node for node in graph.details["nodes"])


def _blends(update: Update, backward: Event, timeline: _Timeline) -> bool:
    """Whether an update applies more than its last backward left: gradients kept aside by hand."""
    after, before = backward.last_seq, update.call.last_seq
    clips = [clip.subject for clip in timeline.between(Kind.CLIP, after, before)]
    if "clip_grad_value_" in clips or timeline.between(Kind.COLLECTIVE, after, before):
        return False  # these turn a gradient too
    made = backward.tensors(Role.GRADIENT)
    applied = update.real_steps[0].tensors(Role.APPLIED_GRADIENT) if update.real_steps else {}
    fits = (
        fit(sketch_of([tensor]), sketch_of([made[key]]))
        for key, tensor in applied.items()
        if key in made and made[key].layout == tensor.layout and made[key].hash != tensor.hash
    )
    return any(found and found.residual > _MORE_THAN_ROUNDING for found in fits)


def _lost_its_gradients(backward: Event, following: Event, timeline: _Timeline) -> bool:
    made, carried = backward.read_as(Role.GRADIENT), following.read_as(Role.CARRIED_GRADIENT)
    if {reading.rollup for reading in made} & {reading.rollup for reading in carried}:
        return False
    if not made or not following.readings:  # the recording was paused
        return False
    if not all(reading.has_detail for reading in made + carried):
        return not carried
    # These frameworks accumulate somewhere else than in `.grad`.
    if any(call.details.get("keeps_gradients") for call in backward.ancestors()):
        return False
    is_sharded = any(e.subject == "reduce_scatter" for e in backward.descendants(Kind.COLLECTIVE))
    if is_sharded and not timeline.between(Kind.ZERO_GRAD, backward.seq, following.seq):
        return False
    left, kept = (
        {key for key, tensor in event.tensors(role).items() if not tensor.is_zero}
        for event, role in ((backward, Role.GRADIENT), (following, Role.CARRIED_GRADIENT))
    )
    return bool(left) and not left & kept


def _extend_to_enclosing_calls(steps: Sequence[Step]) -> None:
    """An update inside a backward ends its step when that backward returns."""
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        assert step.last is not None
        limit = _end(following) if following else float("inf")
        for call in list(step.last.ancestors()):
            if call.end_seq is not None and call.end_seq < limit:
                step.last = call
