"""Follows two runs for as long as they are given the same, to where they make something else of it.

That needs the same seed and data. Without them it ends at the first forward, and finds nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from tracer.format.reader import Key, Tensor
from tracer.format.vocabulary import Kind, Role

from ..differences import Difference, difference
from ..effects import HALF_PRECISION
from ..events import Event
from ..hyperparameters import changes
from ..randomness import changed, state_at
from ..sketches import tolerance_of
from ..steps import Step
from .side import Side

_ROUNDING_OF_HALVES, _ROUNDING_OF_DEVICES = 5e-2, 5e-3  # a GPU may multiply in TF32
_SHARE_OF_AN_UPDATE, _FINEST_DISTANCE = 0.02, 1e-6


class Stage(StrEnum):
    """What differs, although all before it was the same."""

    INPUT = "input"
    OUTPUT = "output"
    TARGET = "target"  # the loss, and the part of the batch that the model was not given
    LOSS = "loss"
    GRADIENT = "gradient"
    REDUCED = "reduced"
    APPLIED = "applied"
    UPDATE = "update"
    WEIGHT = "weight"  # between two steps
    GIVEN = "given"  # no fault: other data, seeds, settings or calls, or mere rounding


@dataclass(frozen=True)
class Parting:
    stage: Stage
    event: Event
    tensors: list[str] = field(default_factory=list)  # the furthest apart first
    distance: float = math.nan
    index: int = 0  # within its step


class _Look(NamedTuple):
    event: Event
    role: Role


_STAGES = {
    Role.OUTPUT: Stage.OUTPUT,
    Role.LOSS: Stage.LOSS,
    Role.LOCAL_GRADIENT: Stage.GRADIENT,
    Role.APPLIED_GRADIENT: Stage.APPLIED,
    Role.WEIGHT: Stage.WEIGHT,
}
_ROLES: dict[str, tuple[Role, ...]] = {
    Kind.BATCH: (Role.BATCH,),
    Kind.FORWARD: (Role.WEIGHT, Role.INPUT, Role.OUTPUT),
    Kind.BACKWARD: (Role.LOSS, Role.LOCAL_GRADIENT, Role.GRADIENT),
    Kind.OPTIMIZER_STEP: (Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT),
}


def first_parting(ours: list[Side], theirs: list[Side], steps: int | None) -> dict[int, Parting]:
    """By rank, within the first `steps`. What one rank is given anew may reach all the others."""
    walks = {a.rank.number: _Walk(a, b) for a, b in zip(ours, theirs, strict=True)}
    length = min(len(side.rank.steps) for side in ours + theirs)
    for number in range(min(length, steps or length)):
        found = {rank: end for rank, walk in walks.items() if (end := walk.through(number))}
        if found:
            first = min(found.values(), key=lambda end: (end.index, end.stage != Stage.GIVEN))
            return {r: end for r, end in found.items() if end.stage == first.stage != Stage.GIVEN}
    return {}


class _Walk:
    def __init__(self, ours: Side, theirs: Side) -> None:
        self._ours, self._theirs = ours, theirs
        self._weights: dict[Key, Tensor] = {}  # on which both agree
        self._batch: Difference | None = None  # the latest one
        self._rounding = 0.0 if ours.devices | theirs.devices <= {"cpu"} else _ROUNDING_OF_DEVICES
        self._is_blurred = False  # by rounding, which an optimizer may magnify

    def through(self, number: int) -> Parting | None:
        steps = [side.rank.steps[number] for side in (self._ours, self._theirs)]
        ours, theirs = (list(_looks(step)) for step in steps)
        drawn = _generators_in_use(steps[0]) | _generators_in_use(steps[1])
        for index, (a, b) in enumerate(zip(ours, theirs, strict=False)):
            states = (state_at(each.event, Role.RNG_BEFORE) for each in (a, b))
            if a.role != b.role or drawn & changed(*states) or not self._is_same_call(a, b):
                return Parting(Stage.GIVEN, a.event, index=index)
            if found := self._compare(a.event, b.event, a.role):
                return replace(found, index=index)
        if ours and (self._is_blurred or len(ours) != len(theirs)):
            return Parting(Stage.GIVEN, ours[-1].event, index=len(ours))
        return None

    def _is_same_call(self, a: _Look, b: _Look) -> bool:
        ours, theirs = a.event, b.event
        if not all(r.has_detail for event in (ours, theirs) for r in event.read_as(a.role)):
            return False
        if ours.kind == Kind.FORWARD:
            if {ours.details["autocast"], theirs.details["autocast"]} & set(HALF_PRECISION):
                self._rounding = _ROUNDING_OF_HALVES
            return self._ours.callee(ours) == self._theirs.callee(theirs)
        if ours.kind == Kind.BACKWARD:
            return _loss_scales(self._ours, ours) == _loss_scales(self._theirs, theirs)
        if a.role == Role.UPDATED_WEIGHT:
            return not changes(ours.details["groups"], theirs.details["groups"])
        return True

    def _compare(self, event: Event, other: Event, role: Role) -> Parting | None:
        ours, theirs = self._ours.tensors(event, role), self._theirs.tensors(other, role)
        keys = [key for key in ours if key in theirs]
        apart = _between(ours, theirs, keys)
        stage = self._stage(event, role, apart, {key: ours[key] for key in keys})
        if role in (Role.WEIGHT, Role.UPDATED_WEIGHT):
            self._weights |= ours
        if stage is None:
            return None
        furthest = sorted(apart.tensors, key=lambda name: -apart.tensors[name])
        return Parting(stage, event, [name.partition(" ")[2] for name in furthest], apart.distance)

    def _stage(
        self, event: Event, role: Role, apart: Difference, ours: dict[Key, Tensor]
    ) -> Stage | None:
        if role == Role.BATCH:
            self._batch = apart
            return None
        if not apart:
            return None if ours or role != Role.INPUT else Stage.GIVEN  # inputs that we cannot see
        if role in (Role.WEIGHT, Role.UPDATED_WEIGHT) and not ours.keys() <= self._weights.keys():
            return Stage.GIVEN
        if role == Role.UPDATED_WEIGHT:
            return self._judge_update(apart, ours)
        tolerance = tolerance_of(t for t in ours.values() if "float" in t.layout["dtype"]) or 0
        if self._is_blurred or role not in (Role.LOSS, Role.WEIGHT, Role.INPUT):
            tolerance = max(tolerance, self._rounding)
        if apart.distance <= tolerance:
            self._is_blurred = True
            return None
        if role == Role.INPUT:
            return Stage.INPUT if self._is_same_data() else Stage.GIVEN
        if role == Role.GRADIENT:
            return Stage.REDUCED if event.read_as(Role.LOCAL_GRADIENT) else Stage.GRADIENT
        return Stage.TARGET if role == Role.LOSS and self._batch else _STAGES[role]

    def _judge_update(self, apart: Difference, ours: dict[Key, Tensor]) -> Stage:
        """Against the size of the update, which is small beside the weights."""
        moved = _between(ours, self._weights, list(ours)).distance
        is_half = any(tensor.layout["dtype"] in HALF_PRECISION for tensor in ours.values())
        least = max(_FINEST_DISTANCE, moved * (0.5 if is_half else _SHARE_OF_AN_UPDATE))
        return Stage.GIVEN if self._is_blurred or apart.distance <= least else Stage.UPDATE

    def _is_same_data(self) -> bool:
        """Whether the loader gave the same, or the same in a part that changes with the batch."""
        if not self._batch:
            return self._batch is not None
        batches = [e.column(Role.BATCH, "hash") for e in self._ours.rank.of_kind(Kind.BATCH)[:3]]
        others = [e.column(Role.BATCH, "hash") for e in self._theirs.rank.of_kind(Kind.BATCH)[:3]]
        return any(
            len(set(hashes := [batch.get(key) for batch in batches])) > 1
            and hashes == [batch.get(key) for batch in others]
            for key in batches[0]
        )


def _between(ours: dict[Key, Tensor], theirs: dict[Key, Tensor], keys: list[Key]) -> Difference:
    return difference(*({" ".join(key): side[key] for key in keys} for side in (ours, theirs)))


def _looks(step: Step) -> Iterator[_Look]:
    """In the order of reading. A loss module is left out: a function may do its work."""
    events = (e for e in step.events if e.subject or e.kind != Kind.FORWARD)
    looks = (
        _Look(event, role)
        for event in events
        if event.succeeded and not (event.kind == Kind.FORWARD and event.inside(Kind.BACKWARD))
        for role in _ROLES.get(event.kind, ())
        if event.read_as(role) or role == Role.INPUT
    )
    return iter(sorted(looks, key=lambda look: look.event.position(look.role)))


def _generators_in_use(step: Step) -> set[str]:
    roles = (Role.RNG_BEFORE, Role.RNG_AFTER)
    events = step.of_kind(Kind.BATCH, Kind.FORWARD, Kind.BACKWARD)
    states = [state for event in events for role in roles if (state := state_at(event, role))]
    return {name for state in states for name in changed(states[0], state)}


def _loss_scales(side: Side, backward: Event) -> set[float | None]:
    calls = side.rank.steps[backward.step].of_kind(Kind.SCALE_LOSS)
    return {call.value(Role.LOSS_SCALE) for call in calls}
