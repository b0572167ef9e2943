"""Follows two runs for as long as they are given the same, to where they make something else of it.

That needs the same seed and data. Without them it ends at the first forward, and finds nothing.
"""

from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from ranktrace._analyzer.check.baseline import same_samples
from ranktrace._analyzer.check.baseline.divergence import (
    HARMLESS_STAGES,
    BaselineDivergence,
    DivergenceStage,
)
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.compare.distance import TensorDifferences, compare_tensors
from ranktrace._analyzer.compare.hyperparameters import BETWEEN_RUNS, hyperparameter_changes
from ranktrace._analyzer.compare.sketches import HALF_PRECISION, sum_tolerance
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.rng import changed_generators, rng_state_at
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_ROUNDING_OF_HALVES, _ROUNDING_OF_DEVICES = 5e-2, 5e-3  # a GPU may multiply in TF32
_SHARE_OF_AN_UPDATE, _FINEST_DISTANCE = 0.02, 1e-6
_STATE = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.BUFFER, Role.UPDATED_BUFFER)
_ROLES: dict[str, tuple[Role, ...]] = {
    Kind.FORWARD: (Role.WEIGHT, Role.BUFFER, Role.INPUT, Role.OUTPUT),
    Kind.BACKWARD: (Role.LOSS, Role.LOCAL_GRADIENT, Role.GRADIENT),
    Kind.OPTIMIZER_STEP: (Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER),
}
_STAGES = {
    Role.OUTPUT: DivergenceStage.OUTPUT,
    Role.LOSS: DivergenceStage.LOSS,
    Role.LOCAL_GRADIENT: DivergenceStage.GRADIENT,
    Role.GRADIENT: DivergenceStage.GRADIENT,
    Role.APPLIED_GRADIENT: DivergenceStage.APPLIED,
    Role.WEIGHT: DivergenceStage.WEIGHT,
    Role.BUFFER: DivergenceStage.BUFFER,
    Role.UPDATED_BUFFER: DivergenceStage.BUFFER,
}


class _Look(NamedTuple):
    event: Event
    role: Role


def first_divergences(
    ours: list[MatchedRank], theirs: list[MatchedRank], steps: int | None
) -> dict[int, BaselineDivergence]:
    """By rank, within the first `steps`. What one rank is given anew may reach all the others."""
    walks = {a.rank.number: _Walk(a, b) for a, b in zip(ours, theirs, strict=True)}
    length = min(len(side.rank.steps) for side in ours + theirs)
    for number in range(min(length, steps or length)):
        if found := {rank: end for rank, walk in walks.items() if (end := walk.through(number))}:
            first = min(
                found.values(), key=lambda end: (end.index, end.stage not in HARMLESS_STAGES)
            )
            return {rank: end for rank, end in found.items() if end.stage == first.stage}
    return {}


class _Walk:
    def __init__(self, ours: MatchedRank, theirs: MatchedRank) -> None:
        self._ours, self._theirs = ours, theirs
        self._state: dict[
            TensorKey, RecordedTensor
        ] = {}  # the weights and buffers on which both agree
        self._agreed: dict[object, _Look] = {}  # later ones, read only once something differs
        self._rounding = 0.0 if ours.devices | theirs.devices <= {"cpu"} else _ROUNDING_OF_DEVICES
        self._is_blurred = False  # by rounding, which an optimizer may magnify

    def through(self, number: int) -> BaselineDivergence | None:
        steps = [side.rank.steps[number] for side in (self._ours, self._theirs)]
        drawn = _generators_in_use(self._ours, number) | _generators_in_use(self._theirs, number)
        ours, theirs = map(_looks, steps)
        for index, (a, b) in enumerate(zip_longest(ours, theirs)):
            if a and b and a.role == b.role and self._is_same_model(a, b):
                stage = self._unequal_premise(a, b, drawn)
                found = BaselineDivergence(stage, a.event) if stage else self._compare(a, b)
            else:
                event = (a or (ours or theirs)[-1]).event
                is_plain = index + number > 0 and not self._is_blurred and bool(ours and theirs)
                counts = {
                    len(s.of_kind(Kind.BACKWARD)) for s in steps if s.ending != StepEnding.TAIL
                }
                found = BaselineDivergence(
                    DivergenceStage.CALLS
                    if is_plain and len(counts) > 1
                    else DivergenceStage.GIVEN,
                    event,
                )
            if found:
                return replace(found, index=index, load=_load_before(steps[0], found))
        return (
            BaselineDivergence(DivergenceStage.GIVEN, ours[-1].event, index=len(ours))
            if self._is_blurred
            else None
        )

    def _is_same_model(self, a: _Look, b: _Look) -> bool:
        is_forward = a.event.kind == Kind.FORWARD
        return not is_forward or self._ours.callee(a.event) == self._theirs.callee(b.event)

    def _unequal_premise(self, a: _Look, b: _Look, drawn: set[str]) -> DivergenceStage | None:
        ours, theirs = a.event, b.event
        if not all(r.has_detail for event in (ours, theirs) for r in event.readings_of(a.role)):
            return DivergenceStage.GIVEN
        if a.role == Role.INPUT and self._is_given_other_text(ours, theirs):
            return DivergenceStage.GIVEN
        if drawn & changed_generators(
            rng_state_at(ours, Role.RNG_BEFORE), rng_state_at(theirs, Role.RNG_BEFORE)
        ):
            return DivergenceStage.RANDOM
        if {ours.details.get("autocast"), theirs.details.get("autocast")} & set(HALF_PRECISION):
            self._rounding = _ROUNDING_OF_HALVES
        if a.role == Role.LOSS and _scales(self._ours, ours) != _scales(self._theirs, theirs):
            return DivergenceStage.LOSS_SCALE if ours.step else DivergenceStage.GIVEN
        is_update = a.role == Role.UPDATED_WEIGHT
        if is_update and hyperparameter_changes(
            ours.details["groups"], theirs.details["groups"], BETWEEN_RUNS
        ):
            return DivergenceStage.SETTINGS
        return None

    def _is_given_other_text(self, ours: Event, theirs: Event) -> bool:
        """The loader's strings or numbers differ, and so do those that the model is given."""
        if ours.rollups(Role.PLAIN_INPUT) == theirs.rollups(Role.PLAIN_INPUT):
            return False
        loaded = _batches(self._ours, ours, Role.PLAIN_BATCH)
        loaded_there = _batches(self._theirs, theirs, Role.PLAIN_BATCH)
        return any(loaded) and any(loaded_there) and loaded != loaded_there

    def _compare(self, a: _Look, b: _Look) -> BaselineDivergence | None:
        if (rollups := a.event.rollups(a.role)) and rollups == b.event.rollups(b.role):
            slots = tuple(reading.slot for reading in a.event.readings_of(a.role))
            self._agreed.pop(slots, None)
            self._agreed |= {slots: a} if a.role in _STATE else {}
            return None
        for look in self._agreed.values():
            self._state |= self._ours.tensors(*look)
        self._agreed.clear()
        ours, theirs = self._ours.tensors(*a), self._theirs.tensors(*b)
        ours = {key: tensor for key, tensor in ours.items() if key in theirs}
        if a.role == Role.BUFFER and not ours.keys() <= self._state.keys():
            # Tables are a part of the model, and show in its output.
            self._state |= {key: each for key, each in ours.items() if each.same_as(theirs[key])}
        if a.role in (Role.BUFFER, Role.UPDATED_BUFFER):
            ours = {key: tensor for key, tensor in ours.items() if key in self._state}
        if a.role == Role.INPUT and not ours:  # it is given something that is no tensor
            return BaselineDivergence(DivergenceStage.GIVEN, a.event)
        apart = _between(ours, theirs)
        stage = self._stage(a, b, apart, ours) if apart else None
        self._state |= ours if a.role in _STATE else {}
        names = [name.partition(" ")[2] for name in apart.furthest_first]
        return BaselineDivergence(stage, a.event, names, apart.distance) if stage else None

    def _stage(
        self, a: _Look, b: _Look, apart: TensorDifferences, ours: dict[TensorKey, RecordedTensor]
    ) -> DivergenceStage | None:
        event, role = a
        if role in _STATE and not ours.keys() <= self._state.keys():
            return DivergenceStage.GIVEN
        if role == Role.UPDATED_WEIGHT:
            return self._judge_update(apart, ours)
        tolerance = sum_tolerance(t for t in ours.values() if "float" in t.layout["dtype"]) or 0
        if self._is_blurred or role not in (Role.LOSS, Role.WEIGHT, Role.INPUT):
            tolerance = max(tolerance, self._rounding)
        if apart.distance <= tolerance:
            self._is_blurred = True
            return None
        if role == Role.INPUT:
            if same_samples.have_same_samples(self._ours, self._theirs, event, b.event):
                return DivergenceStage.INPUT
            return DivergenceStage.SAMPLES if event.step else DivergenceStage.GIVEN
        if (
            event.kind == Kind.BACKWARD
            and role != Role.LOSS
            and _carried(event) != _carried(b.event)
        ):
            return DivergenceStage.CARRIED
        if role == Role.APPLIED_GRADIENT and _is_reduced_by_hand(self._ours, event):
            return DivergenceStage.COMBINED
        if role == Role.GRADIENT and event.readings_of(Role.LOCAL_GRADIENT):
            return DivergenceStage.REDUCED
        if role == Role.LOSS and _batches(self._ours, event) != _batches(self._theirs, b.event):
            return DivergenceStage.TARGET
        return _STAGES[role]

    def _judge_update(
        self, apart: TensorDifferences, ours: dict[TensorKey, RecordedTensor]
    ) -> DivergenceStage:
        """Against the size of the update, which is small beside the weights."""
        moved = _between(ours, self._state).distance
        is_half = any(tensor.layout["dtype"] in HALF_PRECISION for tensor in ours.values())
        least = max(_FINEST_DISTANCE, moved * (0.5 if is_half else _SHARE_OF_AN_UPDATE))
        return (
            DivergenceStage.GIVEN
            if self._is_blurred or apart.distance <= least
            else DivergenceStage.UPDATE
        )


def _between(
    ours: dict[TensorKey, RecordedTensor], theirs: dict[TensorKey, RecordedTensor]
) -> TensorDifferences:
    return compare_tensors(*({" ".join(key): side[key] for key in ours} for side in (ours, theirs)))


def _looks(step: Step) -> list[_Look]:
    """In the order of reading. A loss module is left out: a function may do its work."""
    looks = (
        _Look(event, role)
        for event in step.of_kind(Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
        if event.kind != Kind.FORWARD or (event.subject and not event.inside(Kind.BACKWARD))
        for role in _ROLES[event.kind]
        if event.succeeded and (event.readings_of(role) or role == Role.INPUT)
    )
    return sorted(looks, key=lambda look: look.event.position(look.role))


def _load_before(step: Step, parting: BaselineDivergence) -> Event | None:
    """A resume may be behind anything, and a load of weights behind other weights."""
    causes = ["optimizer"] + ["module"] * (
        parting.stage in (DivergenceStage.WEIGHT, DivergenceStage.BUFFER)
    )
    loads = step.of_kind(Kind.LOAD_STATE) if step.number else []
    return next((each for each in loads if each.details["of"] in causes), None)


def _carried(backward: Event) -> set[int]:
    hashes = backward.column(Role.CARRIED_GRADIENT, "hash")
    return {hashes[key] for key in backward.nonzero(Role.CARRIED_GRADIENT)}


def _is_reduced_by_hand(side: MatchedRank, update: Event) -> bool:
    call = side.rank.steps[update.step].last_before(update, Kind.COLLECTIVE, Kind.BACKWARD)
    return bool(call and call.kind == Kind.COLLECTIVE and not call.inside(Kind.BACKWARD))


def _generators_in_use(side: MatchedRank, number: int) -> set[str]:
    events = (e for step in side.rank.steps[max(number - 1, 0) : number + 1] for e in step.events)
    calls = [each for each in events if each.kind in (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD)]
    roles = (Role.RNG_BEFORE, Role.RNG_AFTER)
    states = [state for call in calls for role in roles if (state := rng_state_at(call, role))]
    return {name for state in states for name in changed_generators(states[0], state)}


def _scales(side: MatchedRank, backward: Event) -> set[float | None]:
    calls = side.rank.steps[backward.step].of_kind(Kind.SCALE_LOSS)
    return {call.value(Role.LOSS_SCALE) for call in calls}


def _batches(side: MatchedRank, call: Event, role: Role = Role.BATCH) -> list[tuple[int, ...]]:
    return [e.rollups(role) for e in side.rank.steps[call.step].of_kind(Kind.BATCH)]
