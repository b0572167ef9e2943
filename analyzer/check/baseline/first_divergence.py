"""Follows a run and its good run value by value, up to the first value that differs.

If everything that went into that value was the same, the code that made it has changed. That takes
the same seed and data: without them the comparison ends at the first forward pass, as `GIVEN`.
"""

import math
from typing import NamedTuple

from ranktrace._analyzer.check.baseline import same_samples
from ranktrace._analyzer.check.baseline.divergence import (
    HARMLESS_STAGES,
    BaselineDivergence,
    DivergenceStage,
)
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.compare.align import BY_POSITION, align
from ranktrace._analyzer.compare.distance import TensorDifferences, compare_tensors
from ranktrace._analyzer.compare.hyperparameters import BETWEEN_RUNS, hyperparameter_changes
from ranktrace._analyzer.compare.sketches import HALF_PRECISION, sum_tolerance
from ranktrace._analyzer.compare.tolerance import (
    BASELINE_ACCELERATOR,
    BASELINE_HALF_PRECISION,
    BASELINE_SMALLEST_UPDATE_DISTANCE,
    BASELINE_UPDATE_SHARE,
    BASELINE_UPDATE_SHARE_IN_HALF_PRECISION,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.rng import changed_generators, rng_state_at
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# What is compared of each kind of call.
_ROLES_BY_KIND: dict[str, tuple[Role, ...]] = {
    Kind.FORWARD: (Role.WEIGHT, Role.BUFFER, Role.INPUT, Role.OUTPUT),
    Kind.BACKWARD: (Role.LOSS, Role.LOCAL_GRADIENT, Role.GRADIENT),
    Kind.OPTIMIZER_STEP: (Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER),
}
_BUFFER_ROLES = (Role.BUFFER, Role.UPDATED_BUFFER)
_STATE_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT, *_BUFFER_ROLES)
# These get no room for the rounding of a device or of autocast, unless an earlier value has shown
# such rounding.
_STRICT_ROLES = (Role.LOSS, Role.WEIGHT, Role.INPUT)
# The stage of a differing value, unless the trace shows a more specific one.
_STAGE_BY_ROLE = {
    Role.OUTPUT: DivergenceStage.OUTPUT,
    Role.LOSS: DivergenceStage.LOSS,
    Role.LOCAL_GRADIENT: DivergenceStage.GRADIENT,
    Role.GRADIENT: DivergenceStage.GRADIENT,
    Role.APPLIED_GRADIENT: DivergenceStage.APPLIED,
    Role.WEIGHT: DivergenceStage.WEIGHT,
    Role.BUFFER: DivergenceStage.BUFFER,
    Role.UPDATED_BUFFER: DivergenceStage.BUFFER,
}

_Tensors = dict[TensorKey, RecordedTensor]


class _CallValue(NamedTuple):
    """The tensors of one role at one call, such as a forward pass's output."""

    event: Event
    role: Role


class _Mismatch(NamedTuple):
    stage: DivergenceStage
    differences: TensorDifferences | None = None


class _StepDivergence(NamedTuple):
    position: int  # among the values of its step
    divergence: BaselineDivergence


def first_divergences(
    ours: list[MatchedRank], theirs: list[MatchedRank], steps: int | None
) -> dict[int, BaselineDivergence]:
    """Return the first divergence within the first `steps`, of each rank that has it.

    What differs on one rank may reach all the others, so only the earliest stage is returned.
    """
    followers = [_RankFollower(a, b) for a, b in zip(ours, theirs, strict=True)]
    length = min(len(side.rank.steps) for side in ours + theirs)
    for number in range(min(length, steps or length)):
        results = [follower.compare_step(number) for follower in followers]
        found = [result for result in results if result]
        if found:
            stage = min(found, key=_earliest_then_harmless).divergence.stage
            return {each.rank: each for _, each in found if each.stage == stage}
    return {}


def _earliest_then_harmless(found: _StepDivergence) -> tuple[int, bool]:
    return found.position, found.divergence.stage not in HARMLESS_STAGES


class _RankFollower:
    """Compares one rank with its counterpart in the good run, one step after the other."""

    def __init__(self, ours: MatchedRank, theirs: MatchedRank) -> None:
        self._ours = ours
        self._theirs = theirs
        self._agreed_state: _Tensors = {}  # the weights and buffers on which both last agreed
        # Later readings of those that were equal too. Their tensors are read only once needed.
        self._unread_state: dict[object, _CallValue] = {}
        is_on_cpu = ours.devices | theirs.devices <= {"cpu"}
        self._kernel_rounding = 0.0 if is_on_cpu else BASELINE_ACCELERATOR
        self._has_seen_rounding = False  # which an optimizer may then magnify

    def compare_step(self, number: int) -> _StepDivergence | None:
        """Return the first divergence in a step. All earlier steps must have been compared."""
        our_step, their_step = self._ours.rank.steps[number], self._theirs.rank.steps[number]
        generators = _generators_in_use(self._ours, number)
        generators |= _generators_in_use(self._theirs, number)
        ours, theirs = _values_of(our_step), _values_of(their_step)
        for position, (a, b) in enumerate(align(ours, theirs, BY_POSITION)):
            if a and b and self._are_counterparts(a, b):
                stage = self._unequal_condition(a, b, generators)
                mismatch = _Mismatch(stage) if stage else self._compare_tensors(a, b)
                if mismatch:
                    return _StepDivergence(position, self._divergence(a, mismatch, our_step))
                continue
            # The runs make other calls from here on. That is a fault only if they have agreed so
            # far, and now make different numbers of backward passes.
            has_agreed = (number > 0 or position > 0) and not self._has_seen_rounding
            if has_agreed and ours and theirs and _has_other_backward_count(our_step, their_step):
                mismatch = _Mismatch(DivergenceStage.CALLS)
            else:
                mismatch = _Mismatch(DivergenceStage.GIVEN)
            nearest = a or (ours or theirs)[-1]
            return _StepDivergence(position, self._divergence(nearest, mismatch, our_step))
        if self._has_seen_rounding:  # the next step begins with other weights
            given = self._divergence(ours[-1], _Mismatch(DivergenceStage.GIVEN), step=None)
            return _StepDivergence(len(ours), given)
        return None

    def _divergence(
        self, value: _CallValue, mismatch: _Mismatch, step: Step | None
    ) -> BaselineDivergence:
        """Build the result. With `step`, it names a load of state in it that may be the cause."""
        stage, differences = mismatch
        name = differences.furthest_first[0] if differences else ""
        return BaselineDivergence(
            self._ours.rank.number,
            value.event,
            value.role,
            name,
            differences.tensors[name] if differences else math.nan,
            differences,
            stage=stage,
            load=_explaining_load(step, stage) if step else None,
        )

    def _are_counterparts(self, a: _CallValue, b: _CallValue) -> bool:
        if a.role != b.role:
            return False
        is_forward = a.event.kind == Kind.FORWARD
        return not is_forward or self._ours.callee(a.event) == self._theirs.callee(b.event)

    def _unequal_condition(
        self, a: _CallValue, b: _CallValue, generators: set[str]
    ) -> DivergenceStage | None:
        """Return what differs besides tensors, so that the two values need not be equal."""
        ours, theirs, role = a.event, b.event, a.role
        if not all(each.has_detail for each in ours.readings_of(role) + theirs.readings_of(role)):
            return DivergenceStage.GIVEN
        if role == Role.INPUT and self._is_given_other_text(ours, theirs):
            return DivergenceStage.GIVEN
        our_rng = rng_state_at(ours, Role.RNG_BEFORE)
        if generators & changed_generators(our_rng, rng_state_at(theirs, Role.RNG_BEFORE)):
            return DivergenceStage.RANDOM
        if any(call.details.get("autocast") in HALF_PRECISION for call in (ours, theirs)):
            self._kernel_rounding = BASELINE_HALF_PRECISION
        if role == Role.LOSS and _loss_scales(self._ours, ours) != _loss_scales(
            self._theirs, theirs
        ):
            return DivergenceStage.LOSS_SCALE if ours.step else DivergenceStage.GIVEN
        if role == Role.UPDATED_WEIGHT:
            our_groups, their_groups = ours.details["groups"], theirs.details["groups"]
            if hyperparameter_changes(our_groups, their_groups, BETWEEN_RUNS):
                return DivergenceStage.SETTINGS
        return None

    def _is_given_other_text(self, ours: Event, theirs: Event) -> bool:
        """Whether the loader's strings or numbers differ, and so do those that the model gets."""
        if ours.rollups(Role.PLAIN_INPUT) == theirs.rollups(Role.PLAIN_INPUT):
            return False
        our_batches = _batch_hashes(self._ours, ours, Role.PLAIN_BATCH)
        their_batches = _batch_hashes(self._theirs, theirs, Role.PLAIN_BATCH)
        return any(our_batches) and any(their_batches) and our_batches != their_batches

    def _compare_tensors(self, a: _CallValue, b: _CallValue) -> _Mismatch | None:
        role = a.role
        rollups = a.event.rollups(role)
        if rollups and rollups == b.event.rollups(role):
            if role in _STATE_ROLES:
                slots = tuple(reading.slot for reading in a.event.readings_of(role))
                self._unread_state.pop(slots, None)  # so that the latest reading comes last
                self._unread_state[slots] = a
            return None
        for value in self._unread_state.values():
            self._agreed_state |= self._ours.tensors(value.event, value.role)
        self._unread_state.clear()

        theirs = self._theirs.tensors(b.event, role)
        ours = self._ours.tensors(a.event, role)
        ours = {key: tensor for key, tensor in ours.items() if key in theirs}
        if role == Role.BUFFER and not ours.keys() <= self._agreed_state.keys():
            self._agreed_state |= {key: ours[key] for key in ours if ours[key].same_as(theirs[key])}
        if role in _BUFFER_ROLES:
            # One that differed from the start is a table of the model, and shows in its output.
            ours = {key: tensor for key, tensor in ours.items() if key in self._agreed_state}
        if role == Role.INPUT and not ours:  # the model is given something that is no tensor
            return _Mismatch(DivergenceStage.GIVEN)

        differences = _differences(ours, theirs)
        stage = self._stage_of(a, b, ours, differences.distance) if differences else None
        if role in _STATE_ROLES:
            self._agreed_state |= ours
        return _Mismatch(stage, differences) if stage else None

    def _stage_of(
        self, a: _CallValue, b: _CallValue, ours: _Tensors, distance: float
    ) -> DivergenceStage | None:
        """Return what it means that two values differ, or None if it is only rounding."""
        event, role = a
        if role in _STATE_ROLES and not ours.keys() <= self._agreed_state.keys():
            return DivergenceStage.GIVEN  # they never agreed on these weights
        if role == Role.UPDATED_WEIGHT:
            is_rounding = self._has_seen_rounding or distance <= self._update_tolerance(ours)
            return DivergenceStage.GIVEN if is_rounding else DivergenceStage.UPDATE
        if distance <= self._tolerance(role, ours):
            self._has_seen_rounding = True
            return None

        if role == Role.INPUT:
            if same_samples.have_same_samples(self._ours, self._theirs, event, b.event):
                return DivergenceStage.INPUT
            return DivergenceStage.SAMPLES if event.step else DivergenceStage.GIVEN
        is_gradient = role in (Role.LOCAL_GRADIENT, Role.GRADIENT)
        if is_gradient and _carried_gradients(event) != _carried_gradients(b.event):
            return DivergenceStage.CARRIED
        if role == Role.APPLIED_GRADIENT and _is_reduced_by_hand(self._ours, event):
            return DivergenceStage.COMBINED
        if role == Role.GRADIENT and event.readings_of(Role.LOCAL_GRADIENT):
            return DivergenceStage.REDUCED
        if role == Role.LOSS:
            our_batches = _batch_hashes(self._ours, event, Role.BATCH)
            if our_batches != _batch_hashes(self._theirs, b.event, Role.BATCH):
                return DivergenceStage.TARGET
        return _STAGE_BY_ROLE[role]

    def _tolerance(self, role: Role, tensors: _Tensors) -> float:
        floats = [tensor for tensor in tensors.values() if "float" in tensor.layout["dtype"]]
        tolerance = sum_tolerance(floats) or 0.0
        if role in _STRICT_ROLES and not self._has_seen_rounding:
            return tolerance
        return max(tolerance, self._kernel_rounding)

    def _update_tolerance(self, updated: _Tensors) -> float:
        """Updated weights are held against the size of the update, which is small beside them."""
        update_size = _differences(updated, self._agreed_state).distance
        is_half = any(tensor.layout["dtype"] in HALF_PRECISION for tensor in updated.values())
        share = BASELINE_UPDATE_SHARE_IN_HALF_PRECISION if is_half else BASELINE_UPDATE_SHARE
        return max(BASELINE_SMALLEST_UPDATE_DISTANCE, update_size * share)


def _differences(ours: _Tensors, theirs: _Tensors) -> TensorDifferences:
    """Compare our tensors with theirs of the same keys, under names like `Net fc.weight`."""
    return compare_tensors(
        {" ".join(key): ours[key] for key in ours}, {" ".join(key): theirs[key] for key in ours}
    )


def _values_of(step: Step) -> list[_CallValue]:
    """Return what is compared of a step, in the order in which it was read."""
    values = []
    for event in step.of_kind(Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP):
        # A loss module, which has no subject, is left out: the other run may use a function for it.
        if event.kind == Kind.FORWARD and (not event.subject or event.inside(Kind.BACKWARD)):
            continue
        if not event.succeeded:
            continue
        for role in _ROLES_BY_KIND[event.kind]:
            if role == Role.INPUT or event.readings_of(role):
                values.append(_CallValue(event, role))
    return sorted(values, key=lambda value: value.event.position(value.role))


def _has_other_backward_count(ours: Step, theirs: Step) -> bool:
    if StepEnding.TAIL in (ours.ending, theirs.ending):
        return False
    return len(ours.of_kind(Kind.BACKWARD)) != len(theirs.of_kind(Kind.BACKWARD))


def _explaining_load(step: Step, stage: DivergenceStage) -> Event | None:
    """A resume, which loads an optimizer, explains anything. A model's load explains its state."""
    if step.number == 0:
        return None
    is_of_state = stage in (DivergenceStage.WEIGHT, DivergenceStage.BUFFER)
    for load in step.of_kind(Kind.LOAD_STATE):
        if load.details["of"] == "optimizer" or (is_of_state and load.details["of"] == "module"):
            return load
    return None


def _carried_gradients(backward: Event) -> set[int]:
    """Return the hashes of the gradients that a backward pass found and added to."""
    hashes = backward.column(Role.CARRIED_GRADIENT, "hash")
    return {hashes[key] for key in backward.nonzero(Role.CARRIED_GRADIENT)}


def _is_reduced_by_hand(side: MatchedRank, update: Event) -> bool:
    """Whether a collective comes between the last backward pass and an update."""
    call = side.rank.steps[update.step].last_before(update, Kind.COLLECTIVE, Kind.BACKWARD)
    return bool(call and call.kind == Kind.COLLECTIVE and not call.inside(Kind.BACKWARD))


def _generators_in_use(side: MatchedRank, number: int) -> set[str]:
    """Return the generators whose state changes in a step or in the one before."""
    states = []
    for step in side.rank.steps[max(number - 1, 0) : number + 1]:
        for call in step.of_kind(Kind.BATCH, Kind.FORWARD, Kind.BACKWARD):
            states += [rng_state_at(call, Role.RNG_BEFORE), rng_state_at(call, Role.RNG_AFTER)]
    known = [state for state in states if state]
    generators: set[str] = set()
    for state in known:
        generators.update(changed_generators(known[0], state))
    return generators


def _loss_scales(side: MatchedRank, backward: Event) -> set[float | None]:
    scalings = side.rank.steps[backward.step].of_kind(Kind.SCALE_LOSS)
    return {scaling.value(Role.LOSS_SCALE) for scaling in scalings}


def _batch_hashes(side: MatchedRank, call: Event, role: Role) -> list[tuple[int, ...]]:
    """Return the roll-up hashes of all batches in the step of a call."""
    return [batch.rollups(role) for batch in side.rank.steps[call.step].of_kind(Kind.BATCH)]
