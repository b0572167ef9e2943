"""Says what the first divergence of two runs comes from, and in which module it arose."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranktrace._analyzer.compare.divergence import CALL, CHECKPOINT, PARAMETER, Divergence
from ranktrace._analyzer.diff.layouts.step_view import RunScope
from ranktrace._analyzer.diff.result import DiffResult, DivergenceExplanation
from ranktrace._analyzer.diff.sections import DivergenceOrigin, LearningRatePair, SetupDifference
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.event_details import dropout_layers, norm_layers
from ranktrace._tracer.format.vocabulary import DEEP_ROLES, Kind, Role

# All other roles are results of computation.
_ORIGIN_BY_ROLE: dict[str, DivergenceOrigin] = {
    CALL: DivergenceOrigin.CALLS,
    PARAMETER: DivergenceOrigin.MODEL,
    CHECKPOINT: DivergenceOrigin.CHECKPOINT,
    Role.RNG_BEFORE: DivergenceOrigin.RNG,
    Role.RNG_AFTER: DivergenceOrigin.RNG,
    Role.BATCH: DivergenceOrigin.DATA,
    Role.INPUT: DivergenceOrigin.DATA,
    Role.SAMPLE: DivergenceOrigin.DATA,
    Role.HYPERPARAMETER: DivergenceOrigin.HYPERPARAMETERS,
    Role.LOSS_SCALE: DivergenceOrigin.HYPERPARAMETERS,
    Role.RECEIVED: DivergenceOrigin.COMMUNICATION,
    Role.UPDATED_WEIGHT: DivergenceOrigin.UPDATE,
    Role.OPTIMIZER_STATE: DivergenceOrigin.UPDATE,
}
# A fault makes the gap leap to at least this many times its earlier size. Rounding makes it creep.
_LEAP = 5

_BATCH_NORM_REMARK = (
    "The model normalises by the statistics of each rank's or micro-batch's own samples, "
    "so it computes something else when the batch is split differently."
)
_DROPOUT_REMARK = (
    "The forward pass draws random numbers, as dropout does, and other layouts draw other "
    "ones. Turn that off to compare the rest."
)


def explain_origin(
    explanation: DivergenceExplanation, result: DiffResult, ours: RunScope, *, is_split: bool
) -> DivergenceExplanation:
    """Add the origin to an explanation. `is_split` means that the runs differ in layout."""
    first = explanation.divergence
    assert first is not None
    rank = ours.rank(first.rank)
    remarks = list(explanation.remarks)

    if first.role in (Role.WEIGHT, Role.BUFFER, Role.LOADED):
        origin = _origin_of_weights(first, rank, ours.start, result.setup)
    else:
        origin = _ORIGIN_BY_ROLE.get(first.role, DivergenceOrigin.COMPUTATION)
    may_be_drift = origin in (DivergenceOrigin.COMPUTATION, DivergenceOrigin.UPDATE)
    if may_be_drift and _has_crept(first, result):
        origin = DivergenceOrigin.DRIFT
    if origin == DivergenceOrigin.COMPUTATION and is_split:
        forwards = rank.steps[first.step].training_forwards
        if any(norm_layers(forward.details).in_train_mode for forward in forwards):
            remarks.append(_BATCH_NORM_REMARK)
        if any(generators_drawn_in(forward) for forward in forwards):
            remarks.append(_DROPOUT_REMARK)
            origin = DivergenceOrigin.RNG
    if origin == DivergenceOrigin.COMPUTATION and _is_frozen_on_one_side(first, rank):
        origin = DivergenceOrigin.MODEL
        remarks.append(f"{first.name} is frozen in only one of the runs.")
    if remark := _describe_other_mode(first, result.sides):
        remarks.append(remark)

    module = _module_of(first, rank) if first.role in DEEP_ROLES else None
    return replace(explanation, origin=origin, module=module, remarks=remarks)


def _origin_of_weights(
    first: Divergence, rank: Rank, first_step: int, setup: Sequence[SetupDifference]
) -> DivergenceOrigin:
    """For weights or buffers that differ before a forward pass, or as they are loaded."""
    if first.step == first_step:
        is_other_model = any(each.topic == "parameter" and each.name != "frozen" for each in setup)
        return DivergenceOrigin.MODEL if is_other_model else DivergenceOrigin.INITIAL_WEIGHTS
    if first.role == Role.LOADED:
        return DivergenceOrigin.CHECKPOINT
    if rank.steps[first.step - 1].ending == StepEnding.BY_HAND:
        return DivergenceOrigin.UPDATE
    if first.role == Role.WEIGHT:
        return DivergenceOrigin.OVERWRITTEN
    return DivergenceOrigin.COMPUTATION


def _has_crept(first: Divergence, result: DiffResult) -> bool:
    """Whether the steps before were nearly as far apart, so that this one does not stand out."""
    if result.tolerance.is_exact or not first.tensors:
        return False
    earlier_steps = [row for row in result.measured if row.step < first.step]
    if first.kind == "weight":
        distance = first.joint_distance
        earlier = [row.weights or 0.0 for row in earlier_steps]
    else:
        distance = first.distance
        earlier = [row.gradients or 0.0 for row in earlier_steps]
    return len(earlier) > 1 and distance < _LEAP * max(earlier)


def _is_frozen_on_one_side(first: Divergence, rank: Rank) -> bool:
    if first.kind != "gradient" or first.other is None:
        return False
    return _is_frozen(first.name, rank) != _is_frozen(first.name, first.other.rank)


def _is_frozen(name: str, rank: Rank) -> bool:
    return any(name in model.details["frozen"] for model in rank.of_kind(Kind.MODEL))


def _describe_other_mode(first: Divergence, sides: tuple[str, str]) -> str | None:
    """If an output differs, say whether the forward pass ran in another mode."""
    if not first.other or first.role not in (Role.OUTPUT, Role.INNER_OUTPUT):
        return None
    for ours, theirs in zip(_modes_of(first.event), _modes_of(first.other.event), strict=False):
        if ours != theirs:
            return f"The forward pass runs {ours} in {sides[0]}, and {theirs} in {sides[1]}."
    return None


def _modes_of(call: Event) -> Iterator[str]:
    """Describe what the forward pass around a call depends on besides its inputs."""
    forward = call.inside(Kind.FORWARD) or call
    if not is_kind(forward, Kind.FORWARD):
        return
    yield "in training mode" if forward.details["training"] else "in eval mode"
    autocast = forward.details["autocast"]
    yield f"under autocast to {autocast}" if autocast else "without autocast"
    active_dropout = dropout_layers(forward.details).in_train_mode
    yield f"with {counted(active_dropout, 'dropout layer')} on"


def _module_of(first: Divergence, rank: Rank) -> str:
    """Return the module that made the differing value, or "" if no submodule did."""
    event = first.event
    if is_kind(event, Kind.OP):
        return event.details["module"]
    if first.role in (Role.INNER_OUTPUT, Role.INNER_INPUT_GRADIENT):
        return event.subject
    step = rank.steps[event.step]
    if first.role == Role.INNER_OUTPUT_GRADIENT:  # the next module's backward may have made it
        hashes = set(event.column(first.role, "hash").values())
        for backward in reversed(step.of_kind(Kind.MODULE_BACKWARD)):
            if hashes & set(backward.column(Role.INNER_INPUT_GRADIENT, "hash").values()):
                return backward.subject
    # What goes into a module, or comes back to it, was made by the module around it.
    for module in reversed(step.of_kind(Kind.MODULE)):
        if module.spans(event.link or event):
            return module.subject
    return ""


class RateComparison(NamedTuple):
    """The learning rates of two runs by step, with a remark if their schedulers' pace differs."""

    rates: dict[int, LearningRatePair]
    remarks: list[str]


def compare_learning_rates(
    ours: RunScope, theirs: RunScope, sides: tuple[str, str]
) -> RateComparison:
    """Return the learning rates that two runs applied. The result is empty if none differs."""
    our_steps = ours.ranks[0].steps[ours.start : -1]
    their_steps = theirs.ranks[0].steps[theirs.start : -1]
    rates = {}
    for our_step, their_step in zip(our_steps, their_steps, strict=False):
        a, b = our_step.learning_rate, their_step.learning_rate
        if a is not None and b is not None:
            rates[our_step.number] = LearningRatePair(a, b)
    if all(pair.a == pair.b for pair in rates.values()):
        return RateComparison({}, [])

    # Step 0 is left out, since constructing a scheduler steps it.
    length = min(len(our_steps), len(their_steps))
    counts = [_scheduler_steps(steps[1:length]) for steps in (our_steps, their_steps)]
    if counts[0] == counts[1]:
        return RateComparison(rates, [])
    (slow_count, slow_side), (fast_count, fast_side) = sorted(zip(counts, sides, strict=True))
    pace = f": {fast_count / slow_count:.3g} times as fast" if slow_count else ""
    remark = (
        f"In {length - 1} updates, {fast_side} steps its scheduler {fast_count} times and "
        f"{slow_side} {slow_count} times{pace}."
    )
    return RateComparison(rates, [remark])


def _scheduler_steps(steps: Sequence[Step]) -> int:
    return sum(len(step.of_kind(Kind.SCHEDULER_STEP)) for step in steps)
