"""Rounding or bug: which gaps between two sides count. docs/diff.md gives the figures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._analyzer.compare.unsharded import RESOLUTION, Gap, joint_distance
from ranktrace._analyzer.diff.runs.precision import BITS
from ranktrace._analyzer.words import percent


class _Rounding(NamedTuple):
    distance: float  # of one gradient, in the first step
    of_norms: float  # rounding points every way, and so changes a norm far less
    of_travel: float  # a weight's share of the way that the updates have taken it


_ROUNDING = {
    "float64": _Rounding(1e-5, 1e-5, 0.001),
    "float32": _Rounding(1e-3, 2e-4, 0.05),
    "tf32": _Rounding(0.015, 0.008, 0.4),
    "float16": _Rounding(0.015, 0.008, 0.4),
    "bfloat16": _Rounding(0.04, 0.02, 0.6),
}
_LARGEST = 0.5  # unrelated tensors are about 1.4 apart
_UNRELATED = 0.25
_FEW, _SMALL_SCALE = 16, 0.5  # elements, and the share of a typical norm that they are held against
_NOISE_MARGIN, _NOISE_LOOK_AHEAD = 4, 2


class Weight(NamedTuple):
    """What rounding may have done to one weight."""

    gap: Gap
    dtype: str
    travelled: float  # the sum of the sizes of its updates
    follows_rounding: bool  # Adam makes full steps of gradients that are nothing else


@dataclass
class Noise:
    """The distances between two good runs. Each entry is the largest up to its step."""

    gradients: list[dict[str, float]] = field(default_factory=list)  # "" is all as one vector
    weights: list[float] = field(default_factory=list)

    def add(self, gradients: Mapping[str, Gap], weights: Mapping[str, Gap]) -> None:
        largest = dict(self.gradients[-1]) if self.gradients else {}
        distances = {name: each.distance for name, each in gradients.items()}
        for name, distance in (distances | {"": joint_distance(gradients.values())}).items():
            largest[name] = max(largest.get(name, 0.0), distance)  # which passes over a NaN
        self.gradients.append(largest)
        self.weights.append(max(0.0, *self.weights[-1:], joint_distance(weights.values())))

    def limit(self, step: int, name: str | None) -> float:
        """Of a gradient, or without a name of all weights. Chaos sets in earlier in some runs."""
        at = min(step + _NOISE_LOOK_AHEAD, len(self.weights) - 1)
        known = self.gradients[at]
        seen = self.weights[at] if name is None else max(known.get(name, 0.0), known[""])
        return max(_NOISE_MARGIN * seen, RESOLUTION)


@dataclass(frozen=True)
class DiffTolerance:
    """A gap counts if it is beyond all that are given. With none given, every bit counts."""

    precision: str = "float32"
    because: str = ""  # why rounding in that format is allowed for; empty if it is not
    is_smooth: bool = False  # rounding cannot switch a unit of the model on or off
    rtol: float | None = None
    noise: Noise | None = None

    @property
    def is_exact(self) -> bool:
        return not self.because and self.rtol is None and self.noise is None

    def limit(self, step: int, name: str = "") -> float:
        """On the distance of a gradient, or of an activation."""
        return max(self._given(step, name), self._rounding(step).distance)

    def gradients_beyond(self, gaps: Mapping[str, Gap], step: int) -> list[str]:
        if self.is_exact:
            return [name for name, each in gaps.items() if each.is_certain]
        typical, excused = _typical_norm(gaps), self.mere_rounding(gaps)
        return [
            name
            for name, each in gaps.items()
            if name not in excused and self._exceeds(each, typical, self._given(step, name), step)
        ]

    def mere_rounding(self, gradients: Mapping[str, Gap]) -> set[str]:
        """Some gradients, as of a bias before a normalisation, are zero but for rounding."""
        unit = _typical_norm(gradients) * max(2.0 ** -BITS[self.precision], RESOLUTION)
        return {
            name
            for name, each in gradients.items()
            if each.larger_norm <= unit * (8 if each.is_of_a_vector else 1 / 4)
            and each.of_norms < each.larger_norm < each.size / _UNRELATED
        }

    def _exceeds(self, gap: Gap, typical: float, given: float, step: int) -> bool:
        """The few elements of a small gradient are sums that may all but cancel."""
        is_small = math.prod(gap.shape) < _FEW and gap.of_norms < gap.larger_norm
        scale = max(gap.larger_norm, typical * (_SMALL_SCALE if is_small else RESOLUTION))
        if gap.size <= given * (scale if self.noise else gap.larger_norm):
            return False
        rounding = self._rounding(step)
        is_scaled = gap.of_norms > max(rounding.of_norms * scale, gap.size / 2)
        return is_scaled or not gap.size <= rounding.distance * scale

    def weights_beyond(self, weights: Mapping[str, Weight], step: int) -> list[str]:
        """They are held against the whole model, since one that began at zero has no scale."""
        if self.is_exact:
            return [name for name, each in weights.items() if each.gap.is_certain]
        given = self._given(step, None)
        if given and joint_distance(each.gap for each in weights.values()) <= given:
            return []
        model = math.hypot(*(each.gap.larger_norm for each in weights.values()))
        return [
            name
            for name, each in weights.items()
            if not each.gap.distance <= given and not each.gap.size <= self._room(each, model, step)
        ]

    def describe(self) -> str:
        if self.rtol is not None:
            return f"a relative tolerance of {self.rtol:g}"
        first = percent(self.limit(0))
        parts = [f"{_NOISE_MARGIN} times the noise between the good runs"] * bool(self.noise)
        parts += [f"rounding in {self.precision}, since {self.because}"] * bool(self.because)
        return f"{', or '.join(parts)} ({first} of a gradient at first, and growing)"

    def _given(self, step: int, name: str | None) -> float:
        return min(self.noise.limit(step, name), _LARGEST) if self.noise else self.rtol or 0.0

    def _rounding(self, step: int) -> _Rounding:
        """Errors add up from step to step."""
        if not self.because:
            return _Rounding(0.0, 0.0, 0.0)
        base = _ROUNDING[self.precision]
        return _Rounding(
            min(base.distance * (1 + step * (0.25 if self.is_smooth else 2)), _LARGEST),
            min(base.of_norms * (1 + step / 10), _LARGEST),
            min(base.of_travel * (1 + step / 20), 1.0),
        )

    def _room(self, weight: Weight, model: float, step: int) -> float:
        if not self.because:
            return 0.0
        stored = 2.0 ** -BITS.get(weight.dtype, math.inf) * weight.gap.larger_norm
        share = 2.5 if weight.follows_rounding else self._rounding(step).of_travel
        return RESOLUTION * model + stored * math.sqrt(1 + step) + share * weight.travelled


def _typical_norm(gaps: Mapping[str, Gap]) -> float:
    return math.hypot(*(each.larger_norm for each in gaps.values())) / math.sqrt(len(gaps) or 1)
