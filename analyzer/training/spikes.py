"""Steps in which a figure of one optimizer is far above what it was just before."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.step_metrics import (
    MeasuredUpdate,
    OptimizerMetrics,
    measure_updates,
)

_WINDOW, _SHORTEST_WINDOW = 20, 5


class MetricSample(NamedTuple):
    step: int
    position: int  # among the step's optimizers
    value: float
    recent: list[float]  # of the same optimizer in the same segment

    def measured(self, rank: Rank) -> MeasuredUpdate:
        return measure_updates(rank, rank.steps[self.step])[self.position]


@cached
def _figures(rank: Rank) -> list[list[OptimizerMetrics]]:
    return [[each.figures for each in measure_updates(rank, step)] for step in rank.steps[:-1]]


def against_the_recent(rank: Rank, figure: str) -> Iterator[MetricSample]:
    """Each finite value of a figure that has enough values before it."""
    windows: dict[tuple[int, str | None], list[float]] = {}
    for of_step in _figures(rank):
        for index, each in enumerate(of_step):
            value = getattr(each, figure)
            if value is None or not math.isfinite(value):
                continue
            key = (each.segment, each.optimizer)
            if each.optimizer is None:  # a program may drop a step because of its spike
                own = [known for known in windows if known[0] == each.segment]
                key = own[0] if len(own) == 1 else key
            recent = windows.get(key, [])
            if len(recent) >= _SHORTEST_WINDOW:
                yield MetricSample(each.step, index, value, recent)
            windows[key] = [*recent[1 - _WINDOW :], value]


def is_outlier(value: float, recent: list[float], factor: float) -> bool:
    """Far above both the usual level and all that was seen lately."""
    return value > 2 * max(recent) and 0 < factor * statistics.median(recent) < value
