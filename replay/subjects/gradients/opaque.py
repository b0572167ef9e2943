"""Estimates the error of a backward whose forward the tape cannot see, from finite differences.

Along a direction of random signs, the measured slope minus the claimed one is on average as large
as the whole error. No step size suits every kernel, so an error counts only if it is the same at
two steps, and does not go away at any other.
"""

import itertools

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.tape import Read, Value
from ranktrace._replay.subjects.gradients.finite_differences import (
    RepeatedFunction,
    Slope,
    elements_in,
    sizes_of,
    widest_repetition,
)
from ranktrace._replay.subjects.gradients.weight_errors import Tolerances

# Most backwards are right, and a first look in float32 shows that. By chance it lets an error of
# 30% pass once in 20,000 times.
_FIRST_DIRECTIONS = 3
_FIRST_STEP = 1e-2
_DIRECTIONS = 6
_STABLE_SHARE = 0.2  # of an error, by which it may differ between two steps
_PERSISTING_SHARE = 0.5  # of an error, which must remain at every step
# A forward is taken for a staircase if this share of the outputs that a large step changes stay
# as they are under a small one.
_STAIRCASE_SHARE = 0.25
_STAIRCASE_STEP = 1e-4
_FLAT_SHARE = 0.01  # of the elements, for a forward to count as partly flat


class NotJudged(Exception):
    """The gradient of an argument cannot be judged. The message follows the Function's name."""


def measured_error(
    call: FunctionCall,
    flats: dict[Value, torch.Tensor],
    outputs: dict[int, torch.Tensor],
    read: Read,
    claimed: torch.Tensor,
    tolerances: Tolerances,
) -> float:
    """Return the relative error of the flat gradient that a backward claims for an argument."""
    value = read.value
    directions = [_random_direction(read, flats[value]) for _ in range(_DIRECTIONS)]
    size = float((claimed * sizes_of(flats[value]) * elements_in(read)).norm())

    def measure(repeated: RepeatedFunction, step: float, count: int) -> list[Slope]:
        slopes = [repeated.slope(value, direction, step) for direction in directions[:count]]
        return [slope for slope in slopes if slope] if all(slopes) else []

    first = measure(RepeatedFunction(call, flats, torch.float32), _FIRST_STEP, _FIRST_DIRECTIONS)
    if first:
        error = _root_mean_square(_residuals(first, claimed, size, _FIRST_STEP))
        if error <= tolerances.rounding:
            return error
    repeated = widest_repetition(call, flats, outputs)
    if repeated is None:
        raise NotJudged("gives other results when it is called again")
    slopes = {step: measure(repeated, step, _DIRECTIONS) for step in repeated.steps_for(value)}
    slopes = {step: each for step, each in slopes.items() if each}
    residuals = [_residuals(each, claimed, size, step) for step, each in slopes.items()]
    least = min(map(_root_mean_square, residuals), default=1.0)
    if least <= tolerances.rounding:
        return least
    if slopes:
        _raise_if_flat(slopes, read, read.of(claimed))
    for smaller, larger in itertools.pairwise(residuals):
        error = _root_mean_square(smaller)
        is_stable = _root_mean_square(smaller - larger) < _STABLE_SHARE * error
        if is_stable and least >= _PERSISTING_SHARE * error:
            return error
    raise NotJudged("has no steady slope under finite differences")


def _random_direction(read: Read, flat: torch.Tensor) -> torch.Tensor:
    """A symmetric matrix stays symmetric, since a backward may rely on that."""
    direction = torch.randn_like(flat, dtype=torch.float64).sign() * elements_in(read)
    tensor = read.of(flat)
    is_square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] and 0 not in read.strides
    if is_square and not read.is_complex and torch.allclose(tensor, tensor.mT, 1e-2, 1e-6):
        signs = read.of(direction)
        signs.copy_(signs.triu() + signs.triu(1).mT)
    return direction


def _residuals(
    slopes: list[Slope], claimed: torch.Tensor, size: float, step: float
) -> torch.Tensor:
    """Return each direction's measured slope minus the claimed one, relative to their size."""
    measured = torch.tensor([slope.change for slope in slopes], dtype=torch.float64)
    expected = torch.tensor([float(claimed @ each.moved) for each in slopes], dtype=torch.float64)
    scale = max(2 * step * size, _root_mean_square(measured))
    return (measured - expected) / scale if scale else measured


def _root_mean_square(numbers: torch.Tensor) -> float:
    return float(numbers.square().mean().sqrt())


def _raise_if_flat(slopes: dict[float, list[Slope]], read: Read, claimed: torch.Tensor) -> None:
    """Where the forward does not change, any gradient is a surrogate."""
    small = slopes[min(slopes, key=lambda step: abs(step - _STAIRCASE_STEP))][0].changed
    large = slopes[max(slopes)]
    if not any(slope.change for slope in large):
        raise NotJudged("is flat in its forward")
    for position, changed in small.items():
        ever_changed = torch.stack([slope.changed[position] for slope in large]).any(0)
        if (ever_changed & ~changed).sum() > _STAIRCASE_SHARE * ever_changed.sum():
            raise NotJudged("rounds or thresholds in its forward")
        if changed.shape == read.shape and (~changed & (claimed != 0)).float().mean() > _FLAT_SHARE:
            raise NotJudged("gives a gradient where its forward is flat")
