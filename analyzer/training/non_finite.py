"""Finds the steps in which NaN or infinity reaches the loss or the weights, and where it arose.

The evidence is each fingerprint's count of non-finite elements, so the answer is a phase of the
step and a call. Finding the operation takes a replay.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ranktrace._analyzer.trace.cuda_graphs import is_hidden_by_graph
from ranktrace._analyzer.trace.events import BackwardEvent, Event, between, gradient_role, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.loss_scaling import unscaled_loss
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


class NonFinitePhase(IntEnum):
    """Where a non-finite value first shows. The earliest phase among the ranks is the cause."""

    # This and DATA are for steps without a loss, such as those of a pipeline's early stages.
    OUTPUT = 0  # first, since it is the next stage's input
    INPUT = 1
    FORWARD = 2
    LOSS = 3
    DATA = 4
    BACKWARD = 5
    REDUCTION = 6
    BEFORE_UPDATE = 7  # between backward and the update, as in clipping
    GIVEN_GRADIENT = 8  # where no backward pass shows the gradients that it left
    UPDATE = 9


class NonFiniteOrigin(NamedTuple):
    """Where the first non-finite value of one step arose on one rank."""

    phase: NonFinitePhase
    calls: list[Event | None]  # the most telling first
    parameters: Sequence[TensorKey] = ()  # whose gradient or weight is non-finite
    loss: float | None = None  # if it is the loss that is non-finite
    # A CUDA graph hides the values before this phase, so it may have arisen earlier in the graph.
    may_be_earlier: bool = False


def non_finite_steps(rank: Rank) -> list[int]:
    """Return the steps whose loss is not finite, or that make a weight non-finite."""
    return [step.number for step in rank.steps if _is_non_finite(rank, step)]


def corrupts_weights(step: Step, update: Update) -> bool:
    """Return whether an update makes a weight non-finite.

    Neither sign is enough alone: a parameter may hold -inf on purpose, and a fused optimizer skips
    a non-finite gradient by itself.
    """
    non_finite = update.outermost_step.nonfinite(Role.UPDATED_WEIGHT)
    if not non_finite:
        return False
    if keys_of(update.applied, "nonfinite"):
        return True
    for event in step.events:
        weights = event.digests(Role.WEIGHT)
        finite = keys_of(weights, "keys") - keys_of(weights, "nonfinite")
        if not finite.isdisjoint(non_finite):
            return True
    return False


def is_guarded(step: Step) -> bool:
    """Return whether the program, and not a scaler, dropped or repaired non-finite gradients."""
    if step.ending == StepEnding.BY_HAND:
        return False
    if not any(map(_may_leave_non_finite_gradients, step.of_kind(Kind.BACKWARD))):
        return False
    return not any(u.uses_grad_scaler or corrupts_weights(step, u) for u in step.updates)


def _may_leave_non_finite_gradients(backward: BackwardEvent) -> bool:
    if backward.was_in_flight(Role.GRADIENT):  # another rank's may be what makes them so
        return True
    return bool(backward.nonfinite(Role.GRADIENT)) or is_hidden_by_graph(backward, Role.GRADIENT)


def non_finite_origin(step: Step) -> NonFiniteOrigin | None:
    """Return where a step's first non-finite value arose, or None if it has none."""
    backwards = step.of_kind(Kind.BACKWARD)
    for backward in backwards:
        loss = unscaled_loss(step, backward)
        if loss is not None and not math.isfinite(loss):
            return _origin_of_loss(step, backward, loss)
    for backward in backwards:
        origin = _origin_in_backward(backward)
        if origin and unscaled_loss(step, backward) is None:
            return _origin_in_forward(step, backward, origin.parameters) or origin
        if origin:
            return origin
    for update in step.updates:
        if origin := _origin_in_update(step, update):
            return origin._replace(may_be_earlier=_has_hidden_gradients(origin, backwards, update))
    return None


def _has_hidden_gradients(
    origin: NonFiniteOrigin, backwards: list[BackwardEvent], update: Update
) -> bool:
    """Return whether the gradients that would show the phase before an origin's are hidden."""
    if origin.phase == NonFinitePhase.UPDATE:
        return any(is_hidden_by_graph(step, Role.APPLIED_GRADIENT) for step in update.inner_steps)
    return bool(backwards) and is_hidden_by_graph(backwards[-1], Role.GRADIENT)


def _is_non_finite(rank: Rank, step: Step) -> bool:
    backwards = step.of_kind(Kind.BACKWARD)
    for backward in backwards:
        if _is_line_search_trial(backward):
            continue
        loss = unscaled_loss(step, backward)
        if loss is not None and not math.isfinite(loss):
            return True
    if stops_at_non_finite_gradient(rank, step):
        return True
    if step.ending == StepEnding.BY_HAND and not step.updates:
        return _corrupts_weights_by_hand(rank, step, backwards)
    return any(corrupts_weights(step, update) for update in step.updates)


def stops_at_non_finite_gradient(rank: Rank, step: Step) -> bool:
    """torchtitan and Megatron-LM raise an error before such a gradient reaches the weights."""
    if rank.ended_well or step.number < rank.step_count - 1 or step.of_kind(Kind.SCALE_LOSS):
        return False
    # After an assertion on the device, the host may still queue an update that never runs.
    if any(update.skipped or update.weights("hash") for update in step.updates):
        return False
    return any(each.nonfinite(gradient_role(each)) for each in step.of_kind(Kind.BACKWARD))


def _is_line_search_trial(backward: BackwardEvent) -> bool:
    """Return whether a closure is run again. A line search may step too far, and then back."""
    update = backward.inside(Kind.OPTIMIZER_STEP)
    return update is not None and next(update.descendants(Kind.BACKWARD)) is not backward


def _corrupts_weights_by_hand(rank: Rank, step: Step, backwards: list[BackwardEvent]) -> bool:
    """Return whether a parameter with a non-finite gradient is non-finite in the next step."""
    non_finite: set[TensorKey] = set()
    for backward in backwards:
        non_finite.update(backward.nonfinite(gradient_role(backward)))
    if not non_finite:
        return False
    later_events = rank.steps[step.number + 1].events
    return any(non_finite.intersection(event.nonfinite(Role.WEIGHT)) for event in later_events)


def _origin_of_loss(step: Step, backward: BackwardEvent, loss: float) -> NonFiniteOrigin:
    """Tell whether the data, a model or the loss function made a loss non-finite."""
    previous = step.last_before(backward, Kind.BACKWARD)
    forwards = between(step.of_kind(Kind.FORWARD), previous.seq if previous else -1, backward.seq)
    with_non_finite_output = [forward for forward in forwards if _may_give_non_finite(forward)]
    first = with_non_finite_output[0] if with_non_finite_output else None
    if first and first.nonfinite(Role.INPUT):
        return NonFiniteOrigin(NonFinitePhase.INPUT, [first, backward], loss=loss)
    if first and first.subject:
        is_hidden = is_hidden_by_graph(first, Role.INPUT)
        return NonFiniteOrigin(NonFinitePhase.FORWARD, [first, backward], (), loss, is_hidden)
    model_calls = [forward for forward in forwards if forward.subject and forward.stack]
    calls = [first, *model_calls[-1:], backward]
    is_hidden = any(is_hidden_by_graph(forward, Role.OUTPUT) for forward in model_calls)
    return NonFiniteOrigin(NonFinitePhase.LOSS, calls, loss=loss, may_be_earlier=is_hidden)


def _may_give_non_finite(forward: Event) -> bool:
    if is_hidden_by_graph(forward, Role.OUTPUT):
        return bool(forward.nonfinite(Role.INPUT))
    return bool(forward.nonfinite(Role.OUTPUT))


def _origin_in_forward(
    step: Step, call: Event, parameters: Sequence[TensorKey]
) -> NonFiniteOrigin | None:
    """Without a loss to go by, find the forward pass behind a call's non-finite gradients."""
    for forward in step.training_forwards:
        if forward.seq < call.seq and forward.nonfinite(Role.OUTPUT):
            if forward.nonfinite(Role.INPUT):
                return NonFiniteOrigin(NonFinitePhase.DATA, [forward, call], parameters)
            return NonFiniteOrigin(NonFinitePhase.OUTPUT, [forward, call], parameters)
    return None


def _origin_in_backward(backward: BackwardEvent) -> NonFiniteOrigin | None:
    # The local gradient is the one from before DDP's all-reduce.
    own_role = Role.LOCAL_GRADIENT if backward.readings_of(Role.LOCAL_GRADIENT) else Role.GRADIENT
    if parameters := backward.nonfinite(own_role):
        return NonFiniteOrigin(NonFinitePhase.BACKWARD, [backward], parameters)
    if parameters := backward.nonfinite(Role.GRADIENT):
        collectives = backward.descendants(Kind.COLLECTIVE)
        reductions = [call for call in collectives if call.subject.endswith("reduce")]
        return NonFiniteOrigin(NonFinitePhase.REDUCTION, [*reductions[:1], backward], parameters)
    return None


def _was_left_unread(backward: Event | None) -> bool:
    return backward is not None and backward.was_in_flight(Role.GRADIENT)


def _origin_in_update(step: Step, update: Update) -> NonFiniteOrigin | None:
    parameters = [key for key, count in update.gradients("nonfinite").items() if count]
    backward = step.last_before(update.call, Kind.BACKWARD)
    if parameters and (not step.of_kind(Kind.BACKWARD) or _was_left_unread(backward)):
        source = step.last_before(update.call, Kind.BACKWARD, Kind.AUTOGRAD_GRAD)
        origin = NonFiniteOrigin(NonFinitePhase.GIVEN_GRADIENT, [update.call, source], parameters)
        return _origin_in_forward(step, update.call, parameters) or origin
    if parameters:
        last = step.last_before(update.inner_steps[0], Kind.CLIP, Kind.COLLECTIVE, Kind.BACKWARD)
        return NonFiniteOrigin(NonFinitePhase.BEFORE_UPDATE, [last, update.call], parameters)
    if corrupts_weights(step, update):
        parameters = [key for key, count in update.weights("nonfinite").items() if count]
        return NonFiniteOrigin(NonFinitePhase.UPDATE, [update.call], parameters)
    return None
