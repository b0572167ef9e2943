"""Steps in which one of a rank's figures is far above what it was just before."""

import math
import statistics
from collections.abc import Iterator

from .figures import Figures, quick_figures
from .rank import Rank
from .remembering import remembered

_WINDOW, _SHORTEST_WINDOW = 20, 5


@remembered
def _figures(rank: Rank) -> list[Figures]:
    return [quick_figures(rank, step) for step in rank.steps[:-1]]


def against_the_recent(rank: Rank, figure: str) -> Iterator[tuple[int, float, list[float]]]:
    """Each step with its finite value of a figure, and the values of the steps just before."""
    recent: list[float] = []
    for each in _figures(rank):
        value = getattr(each, figure)
        if value is not None and math.isfinite(value):
            if len(recent) >= _SHORTEST_WINDOW:
                yield each.step, value, recent
            recent = [*recent[1 - _WINDOW :], value]


def is_outlier(value: float, recent: list[float], factor: float) -> bool:
    """Far above both the usual level and all that was seen lately."""
    return value > 2 * max(recent) and 0 < factor * statistics.median(recent) < value
