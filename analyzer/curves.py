"""A rank's figures by step, for the rules that look for a shape in them."""

import math
import statistics
from collections.abc import Iterator

from .rank import Rank
from .remembering import remembered
from .summary import StepSummary, summarise_step

_WINDOW, _SHORTEST_WINDOW = 20, 5


@remembered
def summaries(rank: Rank) -> list[StepSummary]:
    return [summarise_step(rank, step) for step in rank.steps[:-1]]


def against_the_recent(rank: Rank, figure: str) -> Iterator[tuple[int, float, list[float]]]:
    """Each step with its finite value of a figure, and the values of the steps just before."""
    recent: list[float] = []
    for summary in summaries(rank):
        value = getattr(summary, figure)
        if value is not None and math.isfinite(value):
            if len(recent) >= _SHORTEST_WINDOW:
                yield summary.step, value, recent
            recent = [*recent[1 - _WINDOW :], value]


def is_outlier(value: float, recent: list[float], factor: float) -> bool:
    """Far above both the usual level and all that was seen lately."""
    return value > 2 * max(recent) and 0 < factor * statistics.median(recent) < value
