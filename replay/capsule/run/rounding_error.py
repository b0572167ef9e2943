"""Measures how far a tensor is from its float64 shadow, for `--precision`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._replay.capsule.arguments import unexpanded

# If the shadow is this much smaller than the error, it is itself noise around a true zero.
_NOISE_RATIO = 1e-6
# Tensors are measured in chunks of this many elements, whose temporaries stay in the CPU's cache.
_CHUNK_ELEMENTS = 1 << 17


class RoundingError(NamedTuple):
    """The relative error of a tensor, by norm and by element, since each measure can be fooled.

    A few wrong elements rule the norm, as when a ReLU flips, and a mask's -1e9 hides all from it.
    The mean of the elements' errors is ruled by tiny elements, which seldom matter.
    """

    difference_norm: float = 0
    shadow_norm: float = 0
    by_element: float = 0  # the mean of the relative errors, of which none counts for more than 1
    widespread: float = 0  # the same without the two worst, which may be near zero by chance

    @property
    def by_norm(self) -> float:
        """The norm of the difference over that of the shadow, and at most 1."""
        if not self.shadow_norm:
            return 1.0 if self.difference_norm > 0 else 0.0
        return min(self.difference_norm / self.shadow_norm, 1.0)

    @property
    def at_most(self) -> float:
        """The larger of the two measures."""
        return max(self.by_norm, self.by_element)

    @property
    def at_least(self) -> float:
        """The smaller of the two measures."""
        return min(self.by_norm, self.by_element)

    @property
    def is_noise(self) -> bool:
        """Whether the tensor is zero but for rounding, and so has no accuracy to lose."""
        return self.shadow_norm < _NOISE_RATIO * self.difference_norm


def measure_rounding_error(real: torch.Tensor, shadow: torch.Tensor) -> RoundingError:
    """Compare the finite elements that are not zero in both tensors."""
    if real.shape != shadow.shape or not real.numel():
        return RoundingError()
    difference_norm = shadow_norm = error_sum = worst_error = 0.0
    count = 0
    for narrow, wide in zip(_chunks(unexpanded(real)), _chunks(unexpanded(shadow)), strict=True):
        differences = (wide - narrow).abs().nan_to_num_(0, 0, 0)
        magnitudes = wide.abs().nan_to_num_(0, 0, 0)
        difference_norm = math.hypot(difference_norm, _norm(differences))
        shadow_norm = math.hypot(shadow_norm, _norm(magnitudes))
        count += int(torch.count_nonzero(magnitudes + differences))
        errors = differences.div_(magnitudes).nan_to_num_(0).clamp_(max=1)
        error_sum += float(errors.sum())
        worst_error = max(worst_error, float(errors.max()))
    count = max(count, 1)
    widespread = max(error_sum - 2 * worst_error, 0) / count
    return RoundingError(difference_norm, shadow_norm, error_sum / count, widespread)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Split a CPU tensor along the dimensions with the largest strides."""
    if tensor.numel() <= _CHUNK_ELEMENTS or not tensor.is_cpu:
        yield tensor
        return
    splittable = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
    outermost = max(splittable, key=lambda dim: (tensor.stride(dim), tensor.shape[dim], dim))
    for part in tensor.chunk(math.ceil(tensor.numel() / _CHUNK_ELEMENTS), outermost):
        yield from _chunks(part)


def _norm(magnitudes: torch.Tensor) -> float:
    """Fall back on the largest element if the norm overflows."""
    norm = float(torch.linalg.vector_norm(magnitudes))
    return norm if math.isfinite(norm) else float(magnitudes.max())
