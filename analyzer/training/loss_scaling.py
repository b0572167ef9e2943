"""Loss scaling: the scale, the loss without it, and what became of it by the update."""

import math
from dataclasses import dataclass

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(frozen=True)
class ScaledUpdate:
    step: Step
    update: Update
    backward: Event  # the last one before it
    scaling: Event
    scale: float

    @property
    def norm_made(self) -> float:
        """Of the optimizer's gradients as backward left them; of all if it holds copies."""
        made = self.backward.column(Role.GRADIENT, "norm")
        own = [made[key] for key in self.update.gradients("norm") if key in made]
        return math.hypot(*(own or made.values()))

    @property
    def norm_applied(self) -> float:
        return math.hypot(*self.update.gradients("norm").values())

    def since_backward(self, kind: Kind) -> list[Event]:
        return self.step.between(self.backward, self.update.call, kind)

    def is_unscaled_before(self, event: Event) -> bool:
        return any(
            call.seq < event.seq and call.details["optimizer"] in self.update.optimizers
            for call in self.since_backward(Kind.UNSCALE)
        )


@cached
def scaled_updates(rank: Rank) -> list[ScaledUpdate]:
    """Skipped ones too, but none with a scale near 1."""
    found = []
    for step in rank.steps:
        for update in step.updates:
            backward = step.last_before(update.call, Kind.BACKWARD)
            scaling = scale_call_of(step, backward) if backward else None
            scale = scaling.value(Role.LOSS_SCALE) if scaling else None
            if backward and scaling and scale and scale >= 2:
                found.append(ScaledUpdate(step, update, backward, scaling, scale))
    return found


def loss_scale_after(step: Step) -> float | None:
    """As the scaler's last `update()` in the step left it."""
    scales = (update.value(Role.LOSS_SCALE) for update in step.of_kind(Kind.SCALER_UPDATE))
    return next((scale for scale in reversed(list(scales)) if scale is not None), None)


def unscaled_loss(step: Step, backward: Event) -> float | None:
    """The sum of the scalars that a backward was given, without the loss scale."""
    given = _given_loss(backward)
    if given is None or not math.isfinite(given):  # only the scaled loss may have overflowed
        scaling = scale_call_of(step, backward)
        return scaling.value(Role.LOSS) if scaling else given
    return given / loss_scale_of(step, backward)


def loss_scale_of(step: Step, backward: Event) -> float:
    """The factor by which a GradScaler or a framework has multiplied the loss of a backward."""
    for call in backward.ancestors():
        if call.kind == Kind.FRAMEWORK_BACKWARD and call.details.get("loss_scale"):
            return float(call.details["loss_scale"])
    scalings = [call for call in step.of_kind(Kind.SCALE_LOSS) if call.seq < backward.seq]
    if not scalings:
        return 1.0
    if scale_call_of(step, backward):
        return scalings[-1].value(Role.LOSS_SCALE) or 1.0
    # A program may scale several losses first, and then call backward on each.
    given = backward.value(Role.LOSS)
    for scaling in scalings:
        loss, scale = scaling.value(Role.LOSS), scaling.value(Role.LOSS_SCALE)
        if given and loss and scale and math.isclose(given, loss * scale, rel_tol=1e-3):
            return scale
    return 1.0


def _given_loss(backward: Event) -> float | None:
    """Each scalar counts times the gradient that was passed for it, as in `backward(minus_one)`."""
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


def scale_call_of(step: Step, backward: Event) -> Event | None:
    """The call that scaled the loss of a backward."""
    earlier = step.last_before(backward, Kind.SCALE_LOSS, Kind.BACKWARD)
    return earlier if earlier and earlier.kind == Kind.SCALE_LOSS else None
