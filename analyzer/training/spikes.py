"""Finds steps in which an optimizer's loss or gradient norm is far above its recent values.

The rules `loss-spike` and `exploding-gradients` use this, each with a factor of its own.
"""

import math
import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.step_metrics import (
    MeasuredUpdate,
    OptimizerMetrics,
    measure_updates,
)

# A value is compared with this many before it, so that the level follows the training.
_WINDOW = 20
# With fewer values before it, as at the start of a segment, there is no usual level yet.
_MIN_WINDOW = 5
# A spike is also this many times the highest recent value, so that a noisy metric has none.
_OVER_RECENT_PEAK = 2

SpikeMetric = Literal["loss", "gradient_norm_before_clipping"]


class MetricSample(NamedTuple):
    """One value of an optimizer's metric, with the values that came before it."""

    step: int
    position: int  # among the step's optimizers
    value: float
    recent: list[float]  # of the same optimizer in the same segment

    @property
    def usual(self) -> float:
        """The median of the recent values."""
        return statistics.median(self.recent)

    def measured(self, rank: Rank) -> MeasuredUpdate:
        """Return the updates and backward passes that the value comes from."""
        return measure_updates(rank, rank.steps[self.step])[self.position]


def find_spikes(rank: Rank, metric: SpikeMetric, factor: float) -> list[MetricSample]:
    """Return the values that exceed `factor` times the usual level, and all recent ones by far."""
    spikes = []
    for sample in _samples(rank, metric):
        is_new_peak = sample.value > _OVER_RECENT_PEAK * max(sample.recent)
        if is_new_peak and 0 < factor * sample.usual < sample.value:
            spikes.append(sample)
    return spikes


def _samples(rank: Rank, metric: SpikeMetric) -> Iterator[MetricSample]:
    """Yield each finite value of a metric that has enough values before it."""
    windows: dict[tuple[int, str | None], list[float]] = {}  # by segment and optimizer
    for optimizers_of_step in _metrics_by_step(rank):
        for position, metrics in enumerate(optimizers_of_step):
            value = getattr(metrics, metric)
            if value is None or not math.isfinite(value):
                continue
            key = (metrics.segment, metrics.optimizer)
            if metrics.optimizer is None:
                # A program may drop a step because of its spike. It counts for the only optimizer.
                known = [name for segment, name in windows if segment == metrics.segment]
                if len(known) == 1:
                    key = (metrics.segment, known[0])
            recent = windows.get(key, [])
            if len(recent) >= _MIN_WINDOW:
                yield MetricSample(metrics.step, position, value, recent)
            windows[key] = [*recent[1 - _WINDOW :], value]


@cached
def _metrics_by_step(rank: Rank) -> list[list[OptimizerMetrics]]:
    by_step = []
    for step in rank.steps[:-1]:
        by_step.append([measured.metrics for measured in measure_updates(rank, step)])
    return by_step
