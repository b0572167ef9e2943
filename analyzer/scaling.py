"""Loss scaling: the scale, the loss without it, and what became of it by the update."""

import math
from dataclasses import dataclass

from tracer.format.vocabulary import Kind, Role

from .events import Event
from .rank import Rank
from .remembering import remembered
from .steps import Step
from .updates import Update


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


@remembered
def scaled_updates(rank: Rank) -> list[ScaledUpdate]:
    """Skipped ones too, but none with a scale near 1."""
    found = []
    for step in rank.steps:
        for update in step.updates:
            backward = step.last_before(update.call, Kind.BACKWARD)
            scaling = scaling_of(step, backward) if backward else None
            scale = scaling.value(Role.LOSS_SCALE) if scaling else None
            if backward and scaling and scale and scale >= 2:
                found.append(ScaledUpdate(step, update, backward, scaling, scale))
    return found


def loss_scale(step: Step) -> float | None:
    """As the scaler's last `update()` in the step left it."""
    scales = (update.value(Role.LOSS_SCALE) for update in step.of_kind(Kind.SCALER_UPDATE))
    return next((scale for scale in reversed(list(scales)) if scale is not None), None)


def loss_of(step: Step, backward: Event) -> float | None:
    """Before any loss scaling."""
    return (scaling_of(step, backward) or backward).value(Role.LOSS)


def scaling_of(step: Step, backward: Event) -> Event | None:
    """The call that scaled the loss of a backward."""
    earlier = step.last_before(backward, Kind.SCALE_LOSS, Kind.BACKWARD)
    return earlier if earlier and earlier.kind == Kind.SCALE_LOSS else None
