"""How far two gradients of each weight are apart, and what is too far."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.folding import fold
from ranktrace._replay.subjects.backward.rerun import TapeRun
from ranktrace._replay.subjects.backward.tape import Read, Value, Weight
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward


class Tolerances(NamedTuple):
    """Limits on the relative error of a gradient."""

    rounding: float  # up to this, two gradients are the same
    alarm: float  # below this, a cheaper formula may have been chosen, such as another GELU's
    # A gradient that is zero but for rounding, as of a bias before BatchNorm, has no relative
    # error. So a gradient counts as at least this share of a typical one.
    floor: float


# Each limit on rounding is over ten times the unit roundoff: that of TF32, and that of bfloat16.
_TOLERANCES = Tolerances(rounding=0.01, alarm=0.03, floor=0.01)
_TOLERANCES_16_BIT = Tolerances(rounding=0.05, alarm=0.1, floor=0.2)
_TYPICAL_QUANTILE = 0.5


def tolerances_for(backward: TapedBackward) -> Tolerances:
    """Return the limits that suit the step's dtypes."""
    return _TOLERANCES_16_BIT if backward.uses_16_bit_floats else _TOLERANCES


def weights_behind(values: Iterable[Value]) -> list[Weight]:
    """Return the trained weights to which autograd flows from these values."""
    pending = list(values)
    seen = set(pending)
    found: dict[Weight, None] = {}
    while pending:
        value = pending.pop()
        if value.weight is not None and value.weight.is_trained:
            found[value.weight] = None
        if not value.is_computed or value.producer is None:
            continue
        flowing = [read for read in value.producer.reads if read.flows]
        for read in (*flowing, *value.producer.overwritten.values()):
            if read.value not in seen:
                seen.add(read.value)
                pending.append(read.value)
    return list(found)


def versions_of(weights: Iterable[Weight]) -> list[Read]:
    """Return the reads that a run must track, to give these weights' gradients."""
    return [read for weight in weights for read in weight.versions]


def folded_gradients(
    run: TapeRun, seeds: Mapping[Read, torch.Tensor], weights: list[Weight]
) -> dict[Weight, torch.Tensor]:
    """Send gradients back through a run that tracks these weights, and fold what each gets."""
    gradients = iter(run.gradients(seeds, versions_of(weights)))
    found = {}
    for weight in weights:
        found[weight] = torch.stack([fold(next(gradients)) for _ in weight.versions]).sum(0)
    return found


def relative_errors(
    actual: Mapping[Weight, torch.Tensor], expected: Mapping[Weight, torch.Tensor], floor: float
) -> dict[Weight, float]:
    """Return each weight's error relative to the larger of its two folded gradients, worst first.

    A weight that `actual` lacks has got zero. One whose gradient is not finite is left out.
    """
    sizes, distances = {}, {}
    for weight, wanted in expected.items():
        got = actual[weight].to(wanted) if weight in actual else torch.zeros_like(wanted)
        if got.isfinite().all() and wanted.isfinite().all():
            per_element = weight.versions[0].numel ** -0.5
            sizes[weight] = per_element * float(max(got.double().norm(), wanted.double().norm()))
            distances[weight] = per_element * float((got - wanted).double().norm())
    non_zero = sorted(size for size in sizes.values() if size)
    if not non_zero:
        return dict.fromkeys(sizes, 0.0)
    smallest = floor * non_zero[int(_TYPICAL_QUANTILE * len(non_zero))]
    errors = {weight: distances[weight] / max(size, smallest) for weight, size in sizes.items()}
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def gets_no_gradient(backward: TapedBackward, weight: Weight) -> bool:
    """Return whether a weight that is to be optimized has got nothing, not even by hand."""
    if not weight.is_optimized or weight not in backward.real.asked_for:
        return False
    if weight in backward.real.gradients:
        return not backward.real.gradients[weight].any()
    by_hand = weight.leaf.grad
    return by_hand is None or not by_hand.any()


def describe_weights(weights: list[Weight]) -> str:
    """Return a phrase such as `head.weight and 2 other weights`."""
    others = len(weights) - 1
    if not others:
        return weights[0].name
    return f"{weights[0].name} and {others} other weight{'s' if others > 1 else ''}"
