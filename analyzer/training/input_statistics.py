"""Pools the recorded statistics of samples, and measures how two sets of samples differ."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.training.sample_uses import SamplesEvent
from ranktrace._tracer.format.sample_statistics import OverallStatistics
from ranktrace._tracer.format.vocabulary import Role

# A channel is out of place if it is this far from its own in training, in standard deviations, and
# this many standard errors.
_MIN_CHANNEL_DISTANCE = 0.3
_MIN_STANDARD_ERRORS = 4
# It is in another's place if it is this much closer to that one.
_MIN_TIMES_CLOSER = 4
_MAX_DISTANCE_OF_A_MATCH = 0.4


class Distribution(NamedTuple):
    """The values in some samples. `OverallStatistics` explains the first fields."""

    mean: float
    deviation: float
    deviation_within: float
    least: float
    low: float
    high: float
    greatest: float
    samples: int
    channel_means: np.ndarray  # empty if there are no channels
    channel_deviations: np.ndarray
    channel_drifts: np.ndarray  # half the range of each channel's mean from call to call

    def __str__(self) -> str:
        return (
            f"mean {_rounded(self.mean, self.deviation)} and standard deviation "
            f"{self.deviation:.3g}"
        )


def distribution_of(events: Sequence[SamplesEvent]) -> Distribution | None:
    """Pool the statistics of some calls. Return None if there are none, or all values are equal."""
    overall = []
    means = []
    deviations = []
    for event in events:
        values = {}
        for (_, name), tensor in event.tensors(Role.SAMPLE_STATISTICS).items():
            if tensor.values is not None:
                values[name] = tensor.values.astype(np.float64)
        if "overall" in values:
            overall.append(values["overall"])
            means.append(values.get("means", np.zeros(0)))
            deviations.append(values.get("deviations", np.zeros(0)))
    if not overall:
        return None

    columns = dict(zip(OverallStatistics._fields, np.array(overall).T, strict=True))
    weights = columns["samples"]
    mean, deviation = _pooled(columns["mean"], columns["deviation"], weights)
    if not deviation:
        return None
    if len({len(each) for each in means}) > 1:
        means = deviations = [np.zeros(0)] * len(overall)
    channel_means, channel_deviations = _pooled(np.array(means), np.array(deviations), weights)
    return Distribution(
        mean=float(mean),
        deviation=float(deviation),
        deviation_within=float(np.median(columns["deviation_within"])),
        least=float(columns["least"].min()),
        low=float(np.median(columns["low"])),
        high=float(np.median(columns["high"])),
        greatest=float(columns["greatest"].max()),
        samples=int(weights.sum()),
        channel_means=channel_means,
        channel_deviations=channel_deviations,
        channel_drifts=np.ptp(np.array(means), axis=0) / 2,
    )


def magnitude(call: Event, role: Role) -> float:
    """Return the root mean square of a call's largest real-valued tensor, which any step has."""
    sized = []
    for tensor in call.tensors(role).values():
        if "float" in tensor.layout["dtype"]:
            sized.append((math.prod(tensor.layout["shape"]), tensor.norm))
    size, norm = max(sized, default=(0, 0.0))
    return norm / math.sqrt(size) if size else 0.0


def shift(one: Distribution, other: Distribution) -> float:
    """Return the distance of the means, in units of the larger standard deviation."""
    return abs(one.mean - other.mean) / max(one.deviation, other.deviation)


def scale_ratio(one: Distribution, other: Distribution) -> float:
    """Return by how much the wider of two is wider, both overall and within each sample.

    A short stretch of a trending series is narrow overall, but not within its samples.
    """
    ratios = [one.deviation / other.deviation]
    if one.deviation_within and other.deviation_within:
        ratios.append(one.deviation_within / other.deviation_within)
    return max(min(ratios), 1 / max(ratios), 1.0)


def shape_distance(one: Distribution, other: Distribution) -> float:
    """Return how far the standardised percentiles are apart. A shift or a scale leaves that 0."""
    distances = []
    for ours, theirs in ((one.low, other.low), (one.high, other.high)):
        standardised = (ours - one.mean) / one.deviation
        distances.append(abs(standardised - (theirs - other.mean) / other.deviation))
    return max(distances)


def channel_shifts(trained: Distribution, evaluated: Distribution) -> np.ndarray:
    """Return `shift` for each channel that varies. A drift in training counts as its spread."""
    if len(trained.channel_means) != len(evaluated.channel_means):
        return np.zeros(0)
    spreads = np.maximum(trained.channel_deviations, evaluated.channel_deviations)
    spreads = np.maximum(spreads, trained.channel_drifts)
    varies = (trained.channel_deviations > 0) & (evaluated.channel_deviations > 0)
    shifts: np.ndarray = np.zeros(len(varies))
    shifts[varies] = abs(trained.channel_means - evaluated.channel_means)[varies] / spreads[varies]
    return shifts


def moved_channels(trained: Distribution, evaluated: Distribution) -> dict[int, int]:
    """Return the training's channel for each of the evaluation's, if some have changed places."""
    count = len(trained.channel_means)
    if count != len(evaluated.channel_means):
        return {}
    standard_error = math.sqrt(1 / trained.samples + 1 / evaluated.samples)
    least = max(_MIN_CHANNEL_DISTANCE, _MIN_STANDARD_ERRORS * standard_error)
    distances = np.full((count, count), math.inf)
    for ours, theirs in np.ndindex(count, count):
        deviations = evaluated.channel_deviations[ours], trained.channel_deviations[theirs]
        if min(deviations) > 0:
            gap = abs(evaluated.channel_means[ours] - trained.channel_means[theirs])
            ratio = deviations[0] / deviations[1]
            distances[ours, theirs] = gap / max(deviations) + abs(math.log(ratio))

    displaced = [each for each in range(count) if least < distances[each, each] < math.inf]
    moved: dict[int, int] = {}
    for ours in displaced:
        free = [each for each in displaced if each not in moved.values()]
        theirs = min(free, key=distances[ours].__getitem__)
        limit = min(distances[ours, ours] / _MIN_TIMES_CLOSER, _MAX_DISTANCE_OF_A_MATCH)
        if distances[ours, theirs] > limit:
            return {}
        moved[ours] = theirs
    return moved


def _pooled(
    means: np.ndarray, deviations: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    shares = weights / weights.sum()
    mean = shares @ means
    return mean, np.sqrt(shares @ (deviations**2 + (means - mean) ** 2))


def _rounded(value: float, spread: float) -> str:
    """Leave out the digits of a mean that its spread makes meaningless."""
    return f"{round(value, 2 - math.floor(math.log10(spread))) + 0.0:.3g}"
