"""How far a tensor is from its float64 shadow."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._replay.capsule.arguments import unexpanded

# A shadow this much smaller than the error is itself rounding noise: the true value is zero.
_NOISE = 1e-6
_PIECE = 1 << 17  # elements, whose temporaries stay in the cache


class Error(NamedTuple):
    """There are two measures, by norm and by element, since each is fooled by something.

    A few wrong elements rule the norm, as when a ReLU flips, and a mask's -1e9 hides all from it.
    The mean of the elements' errors is ruled by tiny elements, which seldom matter.
    """

    difference: float = 0  # its norm
    norm: float = 0  # of the shadow
    by_element: float = 0  # the mean of the relative errors, of which none counts for more than 1
    widespread: float = 0  # the same without the two worst, which may be near zero by chance

    @property
    def by_norm(self) -> float:
        return min(self.difference / self.norm, 1.0) if self.norm else float(self.difference > 0)

    @property
    def at_most(self) -> float:
        return max(self.by_norm, self.by_element)

    @property
    def at_least(self) -> float:
        return min(self.by_norm, self.by_element)

    @property
    def is_noise(self) -> bool:
        """A value that is zero but for rounding has no accuracy to lose."""
        return self.norm < _NOISE * self.difference


def measure(real: torch.Tensor, shadow: torch.Tensor) -> Error:
    """Over the finite elements that are not zero in both."""
    if real.shape != shadow.shape or not real.numel():
        return Error()
    difference = norm = total = worst = 0.0
    counted = 0
    for narrow, wide in zip(_pieces(unexpanded(real)), _pieces(unexpanded(shadow)), strict=True):
        gaps, sizes = (each.abs().nan_to_num_(0, 0, 0) for each in (wide - narrow, wide))
        difference, norm = math.hypot(difference, _norm(gaps)), math.hypot(norm, _norm(sizes))
        counted += int(torch.count_nonzero(sizes + gaps))
        relative = gaps.div_(sizes).nan_to_num_(0).clamp_(max=1)
        total, worst = total + float(relative.sum()), max(worst, float(relative.max()))
    counted = max(counted, 1)
    return Error(difference, norm, total / counted, max(total - 2 * worst, 0) / counted)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _PIECE or not tensor.is_cpu:
        yield tensor
        return
    strides = zip(tensor.stride(), tensor.shape, range(tensor.dim()), strict=True)
    _, _, outermost = max(each for each in strides if each[1] > 1)
    for part in tensor.chunk(-(-tensor.numel() // _PIECE), outermost):
        yield from _pieces(part)


def _norm(values: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    return norm if math.isfinite(norm) else float(values.max())
