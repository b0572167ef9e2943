"""Where a learning rate's decay ends, worked out from its values alone.

That needs no scheduler, so it holds for closures, other libraries and rates that are set by hand.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_POINTS = 5  # four determine a cosine, and the fifth confirms it
_MISFIT = 0.01
_CUSTOMARY_FLOOR = 0.1  # of the peak


class DecayEnd(NamedTuple):
    """A range of positions, since a line's values do not show at which floor it will stop."""

    earliest: float
    latest: float

    def shifted(self, offset: float) -> "DecayEnd":
        return DecayEnd(self.earliest + offset, self.latest + offset)

    def is_near(self, position: float, tolerance: float) -> bool:
        return self.earliest - tolerance <= position <= self.latest + tolerance


def end_of_decay(rates: Sequence[float]) -> DecayEnd | None:
    """The index at which the rates stopped falling, or at which they would if they went on.

    None unless they have stopped, or follow a cosine, a line or a power. Unknown rates are NaN.
    """
    start = 0
    for index, (rate, following) in enumerate(pairwise(rates)):
        if following < rate:
            continue
        has_decayed = index - start >= 2 and rate < 0.9 * rates[start]
        # A restart leaps back up, and its schedule goes on.
        if has_decayed and following < (rate + rates[start]) / 2:
            return DecayEnd(index, index)
        start = index + 1
    last = len(rates) - 1
    if last > start and rates[last] <= 0:
        return DecayEnd(last, last)
    if last - start + 1 < _POINTS:
        return None
    # Far apart, so that rounding matters least. The peak may still belong to the warm-up.
    stride = max(1, (last - start - 1) // (_POINTS - 1))
    points = rates[last - stride * (_POINTS - 1) :: stride]
    remaining = _rest_of_power(points, rates[start]) or _rest_of_cosine(points)
    if remaining is None:
        return None
    return DecayEnd(last + stride * remaining.earliest, last + stride * remaining.latest)


def _rest_of_power(points: Sequence[float], peak: float) -> DecayEnd | None:
    """For c * (end - t)**p, the rate over its slope is (end - t) / p, which is a line."""
    first, middle, last = (2 * points[i] / (points[i - 1] - points[i + 1]) for i in (1, 2, 3))
    if first - last < 1e-6 * first:  # an exponential, or slower
        return None
    if abs(first - 2 * middle + last) > _MISFIT * (first - last):
        return None
    power = 2 / (first - last)
    to_zero = last * power - 1
    if abs(power - 1) > _MISFIT:
        return DecayEnd(to_zero, to_zero)
    to_floor = (points[-1] - _CUSTOMARY_FLOOR * peak) / (points[-2] - points[-1])
    return DecayEnd(max(to_floor, 0), to_zero)


def _rest_of_cosine(points: Sequence[float]) -> DecayEnd | None:
    """Whatever its floor, a cosine's falls are a sine: a + c = 2 * cos(angle) * b."""
    a, b, c, d = (rate - following for rate, following in pairwise(points))
    cosines = (a + c) / (2 * b), (b + d) / (2 * c)
    if not all(0 < cosine < 1 for cosine in cosines):
        return None
    earlier, angle = map(math.acos, cosines)
    if abs(angle - earlier) > _MISFIT * angle:
        return None
    phase = math.atan2(d, (d * math.cos(angle) - c) / math.sin(angle))
    rest = (math.pi - phase) / angle - 0.5  # the last fall lies half a stride back
    return DecayEnd(rest, rest)
