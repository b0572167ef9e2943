"""The figures that describe a run and its steps at a glance."""

from math import hypot, prod
from typing import NamedTuple

from tracer.format.reader import Tensor
from tracer.format.vocabulary import Kind, Role

from .events import Event
from .rank import Rank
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


def summarise_models(rank: Rank) -> list[ModelSummary]:
    found: dict[str, ModelSummary] = {}
    for event in rank.of_kind(Kind.FORWARD):
        for owner in {r.owner for r in event.read_as(Role.WEIGHT)} - found.keys():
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
        loss for event in step.of_kind(Kind.BACKWARD) if (loss := _loss(step, event)) is not None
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


def _loss(step: Step, backward: Event) -> float | None:
    """Before any loss scaling."""
    sources = [e for e in step.of_kind(Kind.SCALE_LOSS, Kind.BACKWARD) if e.seq < backward.seq]
    source = sources[-1] if sources and sources[-1].kind == Kind.SCALE_LOSS else backward
    return next((tensor.value for tensor in source.tensors(Role.LOSS).values()), None)


def _gradient_norm(step: Step) -> float | None:
    gradients: dict[tuple[str, str], Tensor] = {}
    for update in step.updates:
        for real in update.real_steps:
            gradients |= real.tensors(Role.APPLIED_GRADIENT)
    if any(tensor.fingerprint["nonfinite"] for tensor in gradients.values()):
        return float("nan")
    return hypot(*(tensor.norm for tensor in gradients.values())) if gradients else None
