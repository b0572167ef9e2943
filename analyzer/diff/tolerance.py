"""Decides which differences between two runs count, and which are only rounding.

A `TensorGap` is how far one tensor of the two runs is apart: its `size` is absolute, and its
`distance` relative.

The limits of step 0 are in `compare/tolerance.py`. This file says how they grow with the steps, and
which tensors get more room. docs/diff.md explains both, under "Rounding or bug".
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._analyzer.compare.tolerance import (
    DIFF_LARGEST_LIMIT,
    DIFF_NOISE_MARGIN,
    DIFF_ROUNDING,
    SIGNIFICANT_BITS,
    SKETCH_RESOLUTION,
    RoundingLimits,
)
from ranktrace._analyzer.compare.unsharded import TensorGap, joint_distance
from ranktrace._analyzer.words import percent

# Errors add up from step to step. Each step adds this share of a gradient's first limit: more where
# rounding can switch a unit on or off, as with ReLU.
_GRADIENT_GROWTH_IF_SMOOTH = 0.25
_GRADIENT_GROWTH_WITH_KINKS = 2
# After this many steps, the limits on a gradient's norm and on a weight have doubled.
_STEPS_TO_DOUBLE_NORM_LIMIT = 10
_STEPS_TO_DOUBLE_WEIGHT_LIMIT = 20

# The elements of a gradient that has fewer than this are sums that may all but cancel. It is held
# against a share of a typical gradient's norm, if that is more than its own.
_FEW_ELEMENTS = 16
_SHARE_OF_TYPICAL_NORM = 0.5

# A gradient is nothing but rounding if its norm is at most this many rounding errors of a typical
# gradient, and if the two sides are so far apart that they look unrelated.
_ROUNDING_ERRORS_OF_A_VECTOR = 8
_ROUNDING_ERRORS_OF_A_MATRIX = 1 / 4
_UNRELATED_DISTANCE = 0.25
# Adam makes full steps of such gradients, which may take the two sides in opposite directions. The
# gap is then twice the way that either has moved, and this leaves a margin.
_TRAVEL_SHARE_OF_RANDOM_STEPS = 2.5

# Chaos sets in earlier in some runs than in others, so noise is taken from this many steps later.
_NOISE_LOOK_AHEAD = 2

# In place of a tensor's name, these stand for all gradients or all weights, taken as one vector.
_ALL_GRADIENTS = ""
_ALL_WEIGHTS = None

_Gaps = Mapping[str, TensorGap]


class WeightGap(NamedTuple):
    """The gap of one weight, with what decides how much of it rounding can explain."""

    gap: TensorGap
    dtype: str
    travelled: float  # the sum of the sizes of its updates so far
    may_step_at_random: bool  # its gradient, or a part of it, may be nothing but rounding


@dataclass
class RunNoise:
    """The distances between two good runs, by step. Each is the largest up to its step."""

    gradients: list[dict[str, float]] = field(default_factory=list)  # by name
    weights: list[float] = field(default_factory=list)

    def add_step(self, gradients: _Gaps, weights: _Gaps) -> None:
        """Append the gaps of the next step. Unknown distances are passed over."""
        distances = {name: gap.distance for name, gap in gradients.items()}
        distances[_ALL_GRADIENTS] = joint_distance(gradients.values())
        largest = dict(self.gradients[-1]) if self.gradients else {}
        for name, distance in distances.items():
            largest[name] = max(largest.get(name, 0.0), distance)  # a NaN never comes out larger
        self.gradients.append(largest)
        so_far = self.weights[-1] if self.weights else 0.0
        self.weights.append(max(so_far, joint_distance(weights.values())))

    def limit(self, step: int, name: str | None) -> float:
        """Return the limit on the distance of one gradient, _ALL_GRADIENTS or _ALL_WEIGHTS."""
        index = min(step + _NOISE_LOOK_AHEAD, len(self.weights) - 1)
        if name is None:  # _ALL_WEIGHTS
            seen = self.weights[index]
        else:
            gradients = self.gradients[index]
            seen = max(gradients.get(name, 0.0), gradients[_ALL_GRADIENTS])
        return max(DIFF_NOISE_MARGIN * seen, SKETCH_RESOLUTION)


@dataclass(frozen=True)
class DiffTolerance:
    """How far two runs may be apart.

    A gap counts if it is beyond the user's limit (`rtol` or `noise`) and beyond rounding. With
    neither given, every bit counts. So that an unknown distance counts too, limits are tested
    as `not distance <= limit`.
    """

    precision: str = "float32"
    because: str = ""  # why rounding in that format is allowed for; empty if it is not
    is_smooth: bool = False  # rounding cannot switch a unit of the model on or off
    rtol: float | None = None
    noise: RunNoise | None = None

    @property
    def allows_rounding(self) -> bool:
        """Whether the runs differ in a way that changes rounding, such as their layout."""
        return bool(self.because)

    @property
    def is_exact(self) -> bool:
        """Whether every bit counts."""
        return not self.allows_rounding and self.rtol is None and self.noise is None

    def limit(self, step: int) -> float:
        """Return the limit on the distance of all gradients together, or of an activation."""
        return max(self._users_limit(step, _ALL_GRADIENTS), self._rounding(step).gradient)

    def describe(self) -> str:
        """Return the text that follows "Allowed for:"."""
        if self.rtol is not None:
            return f"a relative tolerance of {self.rtol:g}"
        parts = []
        if self.noise:
            parts.append(f"{DIFF_NOISE_MARGIN} times the noise between the good runs")
        if self.allows_rounding:
            parts.append(f"rounding in {self.precision}, since {self.because}")
        first = percent(self.limit(0))
        return f"{', or '.join(parts)} ({first} of a gradient at first, and growing)"

    def gradients_beyond(self, gaps: _Gaps, step: int) -> list[str]:
        """Return the names of the gradients whose gaps count."""
        if self.is_exact:
            return [name for name, gap in gaps.items() if gap.bits_differ]
        typical_norm = _typical_norm(gaps)
        excused = self.gradients_of_pure_rounding(gaps)
        names = [name for name in gaps if name not in excused]
        return [name for name in names if self._is_beyond(name, gaps[name], typical_norm, step)]

    def gradients_of_pure_rounding(self, gaps: _Gaps) -> set[str]:
        """Return the gradients that are zero but for rounding, as of a bias before a norm layer."""
        relative_error = max(2.0 ** -SIGNIFICANT_BITS[self.precision], SKETCH_RESOLUTION)
        error = _typical_norm(gaps) * relative_error
        names = set()
        for name, gap in gaps.items():
            errors = (
                _ROUNDING_ERRORS_OF_A_VECTOR if gap.is_of_a_vector else _ROUNDING_ERRORS_OF_A_MATRIX
            )
            looks_unrelated = gap.larger_norm < gap.size / _UNRELATED_DISTANCE
            if gap.larger_norm <= error * errors and looks_unrelated and _is_nonzero_on_both(gap):
                names.add(name)
        return names

    def weights_beyond(self, weights: Mapping[str, WeightGap], step: int) -> list[str]:
        """Return the names of the weights whose gaps count."""
        if self.is_exact:
            return [name for name, weight in weights.items() if weight.gap.bits_differ]
        # Weights are held against the whole model, since one that began at zero has no scale.
        gaps = [weight.gap for weight in weights.values()]
        users_limit = self._users_limit(step, _ALL_WEIGHTS)
        if users_limit and joint_distance(gaps) <= users_limit:
            return []
        model_norm = math.hypot(*(gap.larger_norm for gap in gaps))
        names = []
        for name, weight in weights.items():
            is_rounding = weight.gap.size <= self._weight_rounding(weight, model_norm, step)
            if not is_rounding and not weight.gap.distance <= users_limit:
                names.append(name)
        return names

    def _is_beyond(self, name: str, gap: TensorGap, typical_norm: float, step: int) -> bool:
        is_small = math.prod(gap.shape) < _FEW_ELEMENTS and _is_nonzero_on_both(gap)
        least_share = _SHARE_OF_TYPICAL_NORM if is_small else SKETCH_RESOLUTION
        scale = max(gap.larger_norm, typical_norm * least_share)
        # `--rtol` is relative to the tensor itself. Measured noise gets the same floor as rounding.
        users_scale = scale if self.noise else gap.larger_norm
        if gap.size <= self._users_limit(step, name) * users_scale:
            return False
        rounding = self._rounding(step)
        # The stricter limit on norms holds for a gap that is mostly one of scale.
        is_scaled = gap.norm_change > max(rounding.gradient_norm * scale, gap.size / 2)
        return is_scaled or not gap.size <= rounding.gradient * scale

    def _users_limit(self, step: int, name: str | None) -> float:
        if self.noise:
            return min(self.noise.limit(step, name), DIFF_LARGEST_LIMIT)
        return self.rtol or 0.0

    def _rounding(self, step: int) -> RoundingLimits:
        if not self.allows_rounding:
            return RoundingLimits(0.0, 0.0, 0.0)
        first = DIFF_ROUNDING[self.precision]
        growth = _GRADIENT_GROWTH_IF_SMOOTH if self.is_smooth else _GRADIENT_GROWTH_WITH_KINKS
        return RoundingLimits(
            min(first.gradient * (1 + step * growth), DIFF_LARGEST_LIMIT),
            min(first.gradient_norm * (1 + step / _STEPS_TO_DOUBLE_NORM_LIMIT), DIFF_LARGEST_LIMIT),
            min(first.weight_travel * (1 + step / _STEPS_TO_DOUBLE_WEIGHT_LIMIT), 1.0),
        )

    def _weight_rounding(self, weight: WeightGap, model_norm: float, step: int) -> float:
        """Return the size of the largest gap that rounding explains in one weight."""
        if not self.allows_rounding:
            return 0.0
        from_sketches = SKETCH_RESOLUTION * model_norm
        # Storing the weight rounds it once in each step, and those errors add up as a random walk.
        once_stored = 2.0 ** -SIGNIFICANT_BITS.get(weight.dtype, math.inf) * weight.gap.larger_norm
        from_storage = once_stored * math.sqrt(1 + step)
        if weight.may_step_at_random:
            travel_share = _TRAVEL_SHARE_OF_RANDOM_STEPS
        else:
            travel_share = self._rounding(step).weight_travel
        return from_sketches + from_storage + travel_share * weight.travelled


def _is_nonzero_on_both(gap: TensorGap) -> bool:
    # If one side is zero, the norms differ by all of the larger one.
    return gap.norm_change < gap.larger_norm


def _typical_norm(gaps: _Gaps) -> float:
    """Return the root mean square of the tensors' norms."""
    return math.hypot(*(gap.larger_norm for gap in gaps.values())) / math.sqrt(len(gaps) or 1)
