"""The figures that describe a run and its steps at a glance."""

from math import hypot, isnan, nan, prod
from typing import NamedTuple

from tracer.format.vocabulary import Kind, Role

from .events import Event
from .rank import Rank
from .remembering import summarised
from .steps import Step


class ModelSummary(NamedTuple):
    name: str
    parameters: int  # elements, of the whole model where this rank holds a shard
    tensors: int
    replicas: list[int]  # empty unless a framework declares some
    is_sharded: bool


class StepSummary(NamedTuple):
    step: int
    ending: str
    loss: float | None  # the mean over its backward passes
    learning_rate: float | None  # of the first group, as applied
    gradient_norm: float | None  # of this rank's share, as applied
    seconds: float | None


@summarised
def summarise_models(rank: Rank) -> list[ModelSummary]:
    found: dict[str, ModelSummary] = {}
    for event in rank.of_kind(Kind.FORWARD):
        for owner in sorted({r.owner for r in event.read_as(Role.WEIGHT)} - found.keys()):
            layouts = [tensor.layout for tensor in event.tensors(Role.WEIGHT, owner).values()]
            found[owner] = ModelSummary(
                rank.shared_name(owner),
                sum(prod(layout.get("whole_shape", layout["shape"])) for layout in layouts),
                len(layouts),
                sorted({each for r in event.read_as(Role.WEIGHT, owner) for each in r.replicas}),
                any("whole_shape" in layout for layout in layouts),
            )
    return list(found.values())


def summarise_step(rank: Rank, step: Step) -> StepSummary:
    losses = [
        loss for event in step.of_kind(Kind.BACKWARD) if (loss := loss_of(step, event)) is not None
    ]
    rates = [group.get("lr") for update in step.updates for group in update.hyperparameters]
    before = rank.steps[step.number - 1].last if step.number else None
    start = before.end_ns if before else next((e.start_ns for e in step.events), None)
    end = step.last.end_ns if step.last else None
    return StepSummary(
        step.number,
        str(step.ending),
        sum(losses) / len(losses) if losses else None,
        next((rate for rate in rates if isinstance(rate, int | float)), None),
        _gradient_norm(step),
        None if start is None or end is None else (end - start) / 1e9,
    )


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


def _gradient_norm(step: Step) -> float | None:
    norms = [norm for update in step.updates if (norm := update.gradient_norm) is not None]
    return nan if any(map(isnan, norms)) else hypot(*norms) if norms else None
