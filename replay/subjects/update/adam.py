"""Recognises Adam's formula in a trial, and the mistakes that are made in it.

An update of Adam is `-scale * m / sqrt(v)`, where only `m` and `v` differ between elements. So the
direction of each update shows how the moments are kept, and its length shows the bias correction.
A mistake is named only if it gives the trial's updates exactly. A variant of Adam fits none.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from ranktrace._replay.subjects.update.optimizers import Group, number
from ranktrace._replay.subjects.update.trials import WeightPath

# Bias corrections in float32 are off by 1e-4. The nearest two formulas are 5e-3 apart.
_TOLERANCE = 1e-3
_ELEMENTS = 64  # of a weight. With fewer than 4, any direction may fit by chance.
_FEWEST_ELEMENTS = 4
# The exponents of `1 - beta1**t` and `1 - beta2**t` in the scale.
_ADAMS_EXPONENTS = (-1.0, 0.5)
# No correction is BERT's and RMSprop's choice, and only the second is AdamD's.
_CHOSEN_EXPONENTS = (_ADAMS_EXPONENTS, (0.0, 0.0), (0.0, 0.5))
_EXPONENTS = (-2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0)

Betas = tuple[float, float]


class AdamMistake(NamedTuple):
    description: str  # completes "the optimizer computes Adam, but ..."
    remedy: str
    part: Literal["moments", "correction"]
    numbers: tuple[float, ...] = ()  # that the line of the mistake is likely to use


class _Moments(NamedTuple):
    """One way of keeping the two moments."""

    first: float  # the share of the moment that an update keeps
    second: float
    corrects_first_in_place: bool = False
    corrects_second_in_place: bool = False
    takes_root_in_place: bool = False
    power: float = 0.5


def adam_mistake(
    path: WeightPath, group: Group, weight_counts: set[int], *, counts_itself: bool
) -> AdamMistake | None:
    """Return the mistake that explains a weight's path in a trial `gradients_alone`, if any.

    `weight_counts` says how many weights the trial had in the group and in all. Without
    `counts_itself` the step count may come from the program, and so stands still in a trial.
    """
    if path.start.numel() < _FEWEST_ELEMENTS:
        return None
    gradients, steps = path.gradients[:, :_ELEMENTS], path.steps[:, :_ELEMENTS]
    candidates = _possible_betas(group)
    for betas in candidates:
        scales = _scales(steps, _directions(gradients, _Moments(*betas)))
        if scales is not None and counts_itself:
            return _mistake_in_scale(scales.abs(), betas, group, weight_counts)
        if scales is not None:
            return None
    for betas in candidates[:1]:
        for moments, mistake in _mistaken_moments(betas):
            if _scales(steps, _directions(gradients, moments)) is not None:
                return mistake
    return None


def second_moment_never_decays(path: WeightPath, betas: Betas) -> bool:
    """Return whether a weight's path is Adam's, with a sum of all squared gradients.

    The trial needs a small `beta2`. Near 1 the difference is slight, and Yogi begins the same way.
    """
    directions = _directions(path.gradients[:, :_ELEMENTS], _Moments(betas[0], 1.0))
    fits = _scales(path.steps[:, :_ELEMENTS], directions) is not None
    return fits and path.start.numel() >= _FEWEST_ELEMENTS


def _possible_betas(group: Group) -> list[Betas]:
    """Return the betas, or for settings of unknown meaning, each way of reading them as such."""
    betas = group.get("betas")
    if isinstance(betas, tuple | list):
        values = [each for each in map(number, betas) if each is not None and 0 <= each < 1]
        return [(values[0], values[1])] if len(values) == len(betas) == 2 else []
    decays = sorted(value for value in _numbers(group) if 0.5 <= value < 1)
    if len(decays) == 1 and not group.get("momentum"):  # RMSprop
        return [(0.0, decays[0])]
    return [(decays[0], decays[1]), (decays[1], decays[0])] if len(decays) == 2 else []


def _numbers(group: Group) -> set[float]:
    return {value for value in map(number, group.values()) if value is not None}


def _rates(group: Group) -> set[float]:
    """Return the rate, or without a setting of torch's name for it, all numbers that may be it."""
    rate = number(group.get("lr"))
    return _numbers(group) if rate is None else {rate}


def _directions(gradients: torch.Tensor, moments: _Moments) -> torch.Tensor:
    first = second = torch.zeros_like(gradients[0])
    rows = []
    for count, gradient in enumerate(gradients, 1):
        first = moments.first * first + ((1 - moments.first) or 1) * gradient
        second = moments.second * second + ((1 - moments.second) or 1) * gradient.square()
        if moments.corrects_first_in_place:
            first = first / (1 - moments.first**count)
        if moments.corrects_second_in_place:
            second = second / (1 - moments.second**count)
        rows.append(-first / second**moments.power)
        if moments.takes_root_in_place:
            second = second.sqrt()
    return torch.stack(rows)


def _scales(steps: torch.Tensor, directions: torch.Tensor) -> torch.Tensor | None:
    """Return for each update the factor that turns its direction into it, if there is one."""
    scales = (steps * directions).sum(1) / directions.square().sum(1)
    errors = (steps - scales[:, None] * directions).norm(dim=1) / steps.norm(dim=1)
    # An update of 0, as at the start of a warm-up, says nothing.
    errors = errors[steps.any(dim=1)]
    fits = len(errors) > len(steps) // 2 and bool((errors < _TOLERANCE).all())
    return scales if fits else None


def _mistaken_moments(betas: Betas) -> Iterator[tuple[_Moments, AdamMistake]]:
    beta1, beta2 = betas
    firsts = (beta1, 1 - beta1, beta2, 0.0, 1.0) if beta1 else (beta1,)
    for first, second in itertools.product(firsts, (beta2, 1 - beta2, beta1, 0.0)):
        # With neither moment the update is the gradient's sign, which is how Lion begins.
        if (first, second) in (betas, (0, 0)):
            continue
        description = (
            f"each update keeps {first:.4g} of the first moment and {second:.4g} of the second, "
            f"where its settings say {beta1:.4g} and {beta2:.4g}"
        )
        remedy = "Update each moment in place, as `beta * moment + (1 - beta) * value`."
        wrong = first if first != beta1 else second
        numbers = (wrong, 1 - wrong) if 0 < wrong < 1 else ()
        yield _Moments(first, second), AdamMistake(description, remedy, "moments", numbers)

    remedy = "Leave the stored moments as they are, and compute the update from copies."
    description = "it stores a moment with its bias correction, which is thus applied over and over"
    for in_first, in_second in ((True, False), (False, True), (True, True)):
        moments = _Moments(beta1, beta2, in_first, in_second)
        yield moments, AdamMistake(description, remedy, "correction")
    description = "it stores the square root of the second moment in place of that moment"
    moments = _Moments(beta1, beta2, takes_root_in_place=True)
    yield moments, AdamMistake(description, remedy, "correction")
    description = "it divides by the second moment itself, so larger gradients give smaller updates"
    remedy = "Divide by the square root of the second moment."
    yield _Moments(beta1, beta2, power=1.0), AdamMistake(description, remedy, "correction")


def _mistake_in_scale(
    scales: torch.Tensor, betas: Betas, group: Group, weight_counts: set[int]
) -> AdamMistake | None:
    rates = _rates(group)
    others = {key: value for key, value in group.items() if key not in ("weight_decay", "eps")}
    multipliers = _numbers(others) - {0.0}
    counts = torch.arange(1, len(scales) + 1, dtype=torch.float64)

    def factor_of(correction: torch.Tensor) -> float:
        """Return the scales' constant ratio to a correction, or NaN if it is not constant."""
        ratios = scales / correction
        return float(ratios.mean()) if ratios.max() < ratios.min() * (1 + _TOLERANCE) else math.nan

    def is_rate(factor: float) -> bool:
        return any(math.isclose(factor, rate, rel_tol=_TOLERANCE) for rate in rates)

    for exponents in _CHOSEN_EXPONENTS:
        factor = factor_of(_correction(betas, counts, exponents))
        # A setting may be a multiplier of the rate, for this group.
        if is_rate(factor) or any(is_rate(factor / each) for each in multipliers):
            return None

    remedy = "Raise each weight's step count by one in each update, beginning with 1."
    if is_rate(factor_of(_correction(betas, torch.ones_like(counts)))):
        settled = float(_correction(betas, counts[:1]))
        description = (
            f"update {len(scales)} still has the bias correction of the first, so the step count "
            f"never rises, and updates settle at {settled:.3g} times their proper size"
        )
        return AdamMistake(description, remedy, "correction")
    for stride in sorted({1, 2, *weight_counts}):
        for first in range(1, stride + 2):
            used = first + stride * (counts - 1)
            if is_rate(factor_of(_correction(betas, used))):
                description = (
                    f"the bias corrections of its first updates are those of steps {first}, "
                    f"{first + stride} and {first + 2 * stride}"
                )
                return AdamMistake(description, remedy, "correction")

    remedy = "Divide the first moment by `1 - beta1**t`, and the second by `1 - beta2**t`."
    for exponents in itertools.product(_EXPONENTS, _EXPONENTS):
        if is_rate(factor_of(_correction(betas, counts, exponents))):
            ratio = _correction(betas, counts[:1], exponents) / _correction(betas, counts[:1])
            description = (
                f"its bias correction is (1 - beta1**t)**{exponents[0]:g} * "
                f"(1 - beta2**t)**{exponents[1]:g}, where Adam's exponents are -1 and 0.5, so the "
                f"first update has {float(ratio):.3g} times its proper size"
            )
            return AdamMistake(description, remedy, "correction")
    return _mistake_in_factor(factor_of(_correction(betas, counts)), betas, rates)


def _mistake_in_factor(factor: float, betas: Betas, rates: set[float]) -> AdamMistake | None:
    """Any other constant factor may be a choice, such as one that depends on a weight's width."""
    beta1, beta2 = betas
    for excess, beta in ((1 / (1 - beta1), beta1), (math.sqrt(1 - beta2), beta2)):
        if any(math.isclose(factor, rate * excess, rel_tol=_TOLERANCE) for rate in rates):
            description = (
                f"it adds to a moment without the factor 1 - {beta:g}, so every update has "
                f"{excess:.3g} times its proper size"
            )
            remedy = "Update each moment in place, as `beta * moment + (1 - beta) * value`."
            return AdamMistake(description, remedy, "moments", (beta,))
    return None


def _correction(
    betas: Betas, counts: torch.Tensor, exponents: tuple[float, float] = _ADAMS_EXPONENTS
) -> torch.Tensor:
    first, second = (1 - torch.pow(beta, counts) for beta in betas)
    correction: torch.Tensor = first ** exponents[0] * second ** exponents[1]
    return correction
