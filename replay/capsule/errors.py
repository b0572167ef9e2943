"""How far a tensor is from its float64 shadow."""

import math
from typing import NamedTuple

import torch

from .arguments import unexpanded

# A shadow this much smaller than the error is itself rounding noise: the true value is zero.
_NOISE = 1e-6


class Error(NamedTuple):
    """Two measures, since each is fooled by something.

    A few wrong elements rule the norm, as when a ReLU flips, and a mask's -1e9 hides all from it.
    The mean of the elements' errors is ruled by those that are near zero by chance.
    """

    difference: float  # its norm
    norm: float  # of the shadow
    typical: float  # the mean relative error of an element, where none counts for more than 1

    @property
    def at_most(self) -> float:
        return max(self._by_norm, self.typical)

    @property
    def at_least(self) -> float:
        """Zero for a value that is zero but for rounding, which has no accuracy to lose."""
        return 0.0 if self.norm < _NOISE * self.difference else min(self._by_norm, self.typical)

    @property
    def _by_norm(self) -> float:
        return min(self.difference / self.norm, 1.0) if self.norm else float(self.difference > 0)


def measure(real: torch.Tensor, shadow: torch.Tensor) -> Error:
    """Over the finite elements that are not zero in both."""
    if real.shape != shadow.shape:
        return Error(0, 0, 0)
    real, shadow = unexpanded(real).to(shadow.dtype), unexpanded(shadow)
    gaps = (real - shadow).abs().nan_to_num_(0, 0, 0)
    if not gaps.any():
        return Error(0, _norm(shadow.abs().nan_to_num_(0, 0, 0)), 0)
    sizes = shadow.abs().nan_to_num_(0, 0, 0)
    counted = int(torch.count_nonzero(sizes + gaps))
    typical = float((gaps / sizes).nan_to_num_(0).clamp_(max=1).sum()) / counted
    return Error(_norm(gaps), _norm(sizes), typical)


def _norm(values: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    return norm if math.isfinite(norm) else float(values.max())
