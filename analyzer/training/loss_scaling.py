"""Loss scaling in mixed precision: the scale of each backward pass, and the loss without it.

The rules about `GradScaler` start from `scaled_updates(rank)`. Whatever shows a loss to the user
gets it from `unscaled_loss`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import BackwardEvent, Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.gradient_history import GradientHistory
from ranktrace._tracer.format.vocabulary import Kind, Role

# Below this scale, scaled and unscaled gradients are too alike to tell apart.
_MIN_TELLING_SCALE = 2
# A scaled loss is matched with the product of loss and scale, which may be rounded to 16 bits.
_PRODUCT_TOLERANCE = 1e-3


@dataclass(frozen=True, slots=True)
class ScaledUpdate:
    """An update whose gradients come from a loss that a `GradScaler` had scaled."""

    gradients: GradientHistory
    scale_call: Event  # `scaler.scale(loss)`
    scale: float

    @property
    def update(self) -> Update:
        return self.gradients.update


@cached
def scaled_updates(rank: Rank) -> list[ScaledUpdate]:
    """Return the updates with a scaled loss, skipped ones too, but none with a scale near 1."""
    scaled = []
    for step in rank.steps:
        for update in step.updates:
            backward = step.last_before(update.call, Kind.BACKWARD)
            if backward is None:
                continue
            scale_call = scale_call_of(step, backward)
            if scale_call is None:
                continue
            scale = scale_call.value(Role.LOSS_SCALE)
            if scale is not None and scale >= _MIN_TELLING_SCALE:
                history = GradientHistory(rank, update, backward)
                scaled.append(ScaledUpdate(history, scale_call, scale))
    return scaled


def scale_call_of(step: Step, backward: BackwardEvent) -> Event | None:
    """Return the `scaler.scale(loss)` just before a backward pass, with no other pass between."""
    earlier = step.last_before(backward, Kind.SCALE_LOSS, Kind.BACKWARD)
    return earlier if earlier and earlier.kind == Kind.SCALE_LOSS else None


def loss_scale_after(step: Step) -> float | None:
    """Return the scale as the step's last `scaler.update()` left it."""
    for call in reversed(step.of_kind(Kind.SCALER_UPDATE)):
        scale = call.value(Role.LOSS_SCALE)
        if scale is not None:
            return scale
    return None


def loss_scale_of(step: Step, backward: BackwardEvent) -> float:
    """Return the factor by which a `GradScaler` or a framework multiplied a backward's loss."""
    for call in backward.ancestors():
        if is_kind(call, Kind.FRAMEWORK_BACKWARD) and call.details.get("loss_scale"):
            return float(call.details["loss_scale"])
    scale_calls = [call for call in step.of_kind(Kind.SCALE_LOSS) if call.seq < backward.seq]
    if not scale_calls:
        return 1.0
    if scale_call_of(step, backward):
        return scale_calls[-1].value(Role.LOSS_SCALE) or 1.0
    # A program may scale several losses first, and then call backward on each.
    given = backward.value(Role.LOSS)
    for call in scale_calls:
        loss = call.value(Role.LOSS)
        scale = call.value(Role.LOSS_SCALE)
        if not given or not loss or not scale:
            continue
        if math.isclose(given, loss * scale, rel_tol=_PRODUCT_TOLERANCE):
            return scale
    return 1.0


def unscaled_loss(step: Step, backward: BackwardEvent) -> float | None:
    """Return the sum of the scalars that a backward pass was given, without the loss scale."""
    given = _given_loss(backward)
    if given is not None and math.isfinite(given):
        return given / loss_scale_of(step, backward)
    # The scaled loss may have overflowed while the loss itself is finite.
    scale_call = scale_call_of(step, backward)
    return scale_call.value(Role.LOSS) if scale_call else given


def summed_loss(rank: Rank, backwards: Sequence[BackwardEvent]) -> float | None:
    """Return the sum of some backward passes' unscaled losses, or None if one had no scalar."""
    backwards = [each for each in backwards if _has_loss_of_its_own(rank.steps[each.step], each)]
    if not backwards:
        return None
    total = 0.0
    for backward in backwards:
        loss = unscaled_loss(rank.steps[backward.step], backward)
        if loss is None:
            return None
        total += loss
    last = backwards[-1]
    for call in rank.steps[last.step].of_kind(Kind.FRAMEWORK_BACKWARD):
        if call.seq > last.seq and call.details.get("divisor"):  # a pipeline takes the mean
            return total / float(call.details["divisor"])
    return total


def _has_loss_of_its_own(step: Step, backward: BackwardEvent) -> bool:
    """A chunk's loss is a part of a later one, and a stage's earlier chunks get only a gradient."""
    around = backward.inside(Kind.FRAMEWORK_BACKWARD)
    if around and around.details.get("partial_losses"):
        return False
    if _given_loss(backward) is not None:
        return True
    earlier = step.last_before(backward, Kind.STAGE_INPUT, Kind.BACKWARD)
    return earlier is None or earlier.kind != Kind.STAGE_INPUT or earlier.subject != "gradient"


def _given_loss(backward: BackwardEvent) -> float | None:
    """Sum a backward's scalars, each times the gradient passed for it: `backward(minus_one)`."""
    counts = [reading.count for reading in backward.readings_of(Role.LOSS)]
    if counts == [1] and not backward.readings_of(Role.LOSS_SCALE):
        return backward.value(Role.LOSS)
    factors = backward.tensors(Role.LOSS_SCALE)
    terms = []
    for key, tensor in backward.tensors(Role.LOSS).items():
        factor = factors[key].value if key in factors else 1.0
        if tensor.value is None or factor is None:
            return None
        terms.append(tensor.value * factor)
    return sum(terms) if terms else None
