"""The figures that describe a step, as `show`, the curves and the exported table give them."""

from collections.abc import Iterator
from math import hypot, isnan, nan
from typing import NamedTuple

from tracer.format.vocabulary import Kind

from .rank import Rank
from .run import Run
from .scaling import loss_of, loss_scale
from .steps import Step
from .update_sizes import update_ratios


class Figures(NamedTuple):
    step: int
    ending: str
    loss: float | None  # the mean over its backward passes
    learning_rate: float | None
    gradient_norm: float | None  # of this rank's share, as applied
    update_ratio: float | None
    loss_scale: float | None
    seconds: float | None


def figures(run: Run, rank: Rank) -> Iterator[Figures]:
    """The tail comes last."""
    ratios = update_ratios(run, rank)
    for step in rank.steps:
        yield quick_figures(rank, step)._replace(
            update_ratio=ratios.get(step.number), loss_scale=loss_scale(step)
        )


def quick_figures(rank: Rank, step: Step) -> Figures:
    """Without the update ratio, which takes reading all weights, and the loss scale."""
    losses = [
        loss for event in step.of_kind(Kind.BACKWARD) if (loss := loss_of(step, event)) is not None
    ]
    before = rank.steps[step.number - 1].last if step.number else None
    start = before.end_ns if before else next((e.start_ns for e in step.events), None)
    end = step.last.end_ns if step.last else None
    return Figures(
        step=step.number,
        ending=str(step.ending),
        loss=sum(losses) / len(losses) if losses else None,
        learning_rate=step.learning_rate,
        gradient_norm=_gradient_norm(step),
        update_ratio=None,
        loss_scale=None,
        seconds=None if start is None or end is None else (end - start) / 1e9,
    )


def _gradient_norm(step: Step) -> float | None:
    norms = [norm for update in step.updates if (norm := update.gradient_norm) is not None]
    return nan if any(map(isnan, norms)) else hypot(*norms) if norms else None
