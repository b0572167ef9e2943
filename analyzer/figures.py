"""All the figures of a rank's steps, as the curves and the exported table give them."""

from collections.abc import Iterator
from typing import NamedTuple

from .rank import Rank
from .run import Run
from .summary import loss_scale, summarise_step
from .update_sizes import update_ratios


class Figures(NamedTuple):
    step: int
    ending: str
    loss: float | None
    learning_rate: float | None
    gradient_norm: float | None
    update_ratio: float | None
    loss_scale: float | None
    seconds: float | None


def figures(run: Run, rank: Rank) -> Iterator[Figures]:
    """The tail comes last."""
    ratios = update_ratios(run, rank)
    for step in rank.steps:
        yield Figures(
            **summarise_step(rank, step)._asdict(),
            update_ratio=ratios.get(step.number),
            loss_scale=loss_scale(step),
        )
