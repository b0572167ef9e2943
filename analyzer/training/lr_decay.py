"""Works out where a learning rate's decay ends, from the rate's values alone.

That needs no scheduler, so it holds for closures, other libraries and rates that are set by hand.
The schedule rules compare the end with the length of the run.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

# Four points determine a cosine, and the fifth confirms it.
_FIT_POINTS = 5
# How far, relatively, the confirming point may lie off a curve that still counts as fitting.
_FIT_TOLERANCE = 0.01
# A line does not show at which floor it will stop. A customary one is this share of the peak.
_CUSTOMARY_FLOOR = 0.1
# Rates have decayed once they fell this often in a row, to below this share. Less is a wobble.
_MIN_FALLS = 2
_DECAYED_SHARE = 0.9
# Rate over slope is constant for an exponential. A relative change below this is rounding.
_CONSTANT_TOLERANCE = 1e-6


class DecayEnd(NamedTuple):
    """The range of positions in which a decay ends. Only a linear decay gives a real range."""

    earliest: float
    latest: float

    @classmethod
    def at(cls, position: float) -> "DecayEnd":
        """Return an end that is known exactly."""
        return cls(position, position)

    def shifted(self, offset: float) -> "DecayEnd":
        """Return the same range, `offset` positions later."""
        return DecayEnd(self.earliest + offset, self.latest + offset)

    def is_near(self, position: float, tolerance: float) -> bool:
        """Return whether a position is in the range, or at most `tolerance` outside it."""
        return self.earliest - tolerance <= position <= self.latest + tolerance


def end_of_decay(rates: Sequence[float]) -> DecayEnd | None:
    """Return the index at which the rates stopped falling, or at which they would if they went on.

    The result is None unless they have stopped, or follow a cosine, a line or a power. Unknown
    rates are given as NaN.
    """
    peak = 0  # the index at which the current fall began
    for index, (rate, following) in enumerate(pairwise(rates)):
        if following < rate:
            continue
        has_decayed = index - peak >= _MIN_FALLS and rate < _DECAYED_SHARE * rates[peak]
        # A restart leaps more than halfway back up, and its schedule goes on.
        if has_decayed and following < (rate + rates[peak]) / 2:
            return DecayEnd.at(index)
        peak = index + 1
    last = len(rates) - 1
    if last > peak and rates[last] <= 0:
        return DecayEnd.at(last)
    return _extrapolated_end(rates, peak)


def _extrapolated_end(rates: Sequence[float], peak: int) -> DecayEnd | None:
    """Fit a curve to rates that fall from index `peak` to the last, and return its end."""
    last = len(rates) - 1
    if last - peak + 1 < _FIT_POINTS:
        return None
    # Far apart, so that rounding matters least. The peak may still belong to the warm-up.
    stride = max(1, (last - peak - 1) // (_FIT_POINTS - 1))
    points = rates[last - stride * (_FIT_POINTS - 1) :: stride]
    strides_left = _strides_left_of_power(points, rates[peak]) or _strides_left_of_cosine(points)
    if strides_left is None:
        return None
    return DecayEnd(last + stride * strides_left.earliest, last + stride * strides_left.latest)


def _strides_left_of_power(points: Sequence[float], peak_rate: float) -> DecayEnd | None:
    """Return how far after the last point a curve c * (end - t)**p ends, if the points fit one.

    For such a curve the rate over its slope is (end - t) / p, which is a line.
    """
    first, middle, last = (2 * points[i] / (points[i - 1] - points[i + 1]) for i in (1, 2, 3))
    if first - last < _CONSTANT_TOLERANCE * first:  # an exponential, or slower
        return None
    if abs(first - 2 * middle + last) > _FIT_TOLERANCE * (first - last):
        return None
    power = 2 / (first - last)
    to_zero = last * power - 1
    if abs(power - 1) > _FIT_TOLERANCE:
        return DecayEnd.at(to_zero)
    to_floor = (points[-1] - _CUSTOMARY_FLOOR * peak_rate) / (points[-2] - points[-1])
    return DecayEnd(max(to_floor, 0), to_zero)


def _strides_left_of_cosine(points: Sequence[float]) -> DecayEnd | None:
    """Return how far after the last point a cosine reaches its low, if the points fit one.

    Whatever its floor, a cosine's falls a, b, c, d from point to point lie on a sine. So
    a + c = 2 * cos(angle) * b, where `angle` is what one stride adds to the phase.
    """
    a, b, c, d = (rate - following for rate, following in pairwise(points))
    cosines = ((a + c) / (2 * b), (b + d) / (2 * c))
    if not all(0 < cosine < 1 for cosine in cosines):
        return None
    earlier_angle, angle = map(math.acos, cosines)
    if abs(angle - earlier_angle) > _FIT_TOLERANCE * angle:
        return None
    phase = math.atan2(d, (d * math.cos(angle) - c) / math.sin(angle))
    return DecayEnd.at((math.pi - phase) / angle - 0.5)  # the last fall lies half a stride back
