"""Measures what an optimizer's weight decay does to stand-in weights."""

import math
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.update.optimizers import Group, number
from ranktrace._replay.subjects.update.trials import OptimizerTrials, Trial, WeightPath

_TOLERANCE = 2e-3  # below the 1% by which Nesterov's term at a momentum of 0.98 is short of 2
_FEWEST_ELEMENTS = 8  # for a direction to mean anything
# Decay that is independent of the rate is a choice, made with values near 1e-4. From this value on
# it would halve every weight within 140 updates, so the value was meant to be times the rate.
_LARGEST_DECAY_WITHOUT_RATE = 0.005


class DecayMistake(NamedTuple):
    description: str  # completes "the optimizer ..."
    remedy: str
    numbers: tuple[float, ...]  # that the line of the mistake is likely to use


def decay_mistake(trials: OptimizerTrials) -> DecayMistake | None:
    """Return what is wrong with the sign or the size of the weight decay, if anything."""
    if not any(number(group.get("weight_decay")) for group in trials.groups):
        return None
    without_decay = trials.run(Trial(settings={"weight_decay": 0.0}))
    at_rest = _at_rest(trials)
    for plain, undecayed, resting in zip(trials.plain, without_decay, at_rest, strict=True):
        group = trials.groups[plain.group]
        rate, decay = number(group.get("lr")), number(group.get("weight_decay"))
        if not rate or not decay or plain.start.count_nonzero() < _FEWEST_ELEMENTS:
            continue
        numbers = (decay, rate * decay, 1 - rate * decay, 1 + rate * decay, 1 - decay)
        effect = (plain.steps - undecayed.steps).sum(0)
        growth = float(effect.dot(plain.start) / plain.start.square().sum())
        # After a projection or a normalisation, what is left of the decay has no clear direction.
        is_outward = torch.cosine_similarity(effect, plain.start, dim=0, eps=1e-30) > 0.5
        if decay > 0 and is_outward and growth > rate * decay:
            description = (
                f"ends {len(plain.steps)} updates with {trials.names[plain.index]} larger by "
                f"{growth:.2g} of its size than without weight decay, so the decay has the wrong "
                "sign"
            )
            return DecayMistake(description, "Make the decay pull weights towards 0.", numbers)
        description = _wrong_size(resting, group, rate, decay)
        if description and _depends_on_decay(trials, resting, decay):
            remedy = "Apply the decay once in each update, multiplied by the rate."
            return DecayMistake(description, remedy, numbers)
    return None


def _at_rest(trials: OptimizerTrials, **settings: float) -> list[WeightPath]:
    """Return one update with gradients of 0, in which only the decay moves a weight."""
    settings["eps"] = 1e-16
    return trials.run(Trial(updates=1, gradient_factor=lambda *_: 0.0, settings=settings))


def _depends_on_decay(trials: OptimizerTrials, resting: WeightPath, decay: float) -> bool:
    """LAMB scales the decay to `lr * weight`, which may equal a mistake's share by chance."""
    doubled = {path.index: path for path in _at_rest(trials, weight_decay=2 * decay)}
    change = doubled[resting.index].steps - resting.steps
    return bool(change.norm() > 1e-5 * resting.steps.norm())


def _wrong_size(resting: WeightPath, group: Group, rate: float, decay: float) -> str:
    """Judge an update with gradients of 0.

    Decoupled decay takes a share of the weight. Decay that Adam adds to the gradient is normalised
    with it, and so moves each element by the rate.
    """
    weight, step = resting.start, resting.steps[0]
    terms = torch.stack([-weight, -weight.sign()], dim=1)
    if not step.isfinite().all() or weight.abs().std() < 0.1 * weight.abs().mean():
        return ""  # if all elements have one size, the two terms are the same
    solution = torch.linalg.lstsq(terms, step[:, None]).solution[:, 0]
    if (terms @ solution - step).norm() > _TOLERANCE * step.norm():
        return ""
    share, distance = solution.tolist()
    is_in_gradient = distance > rate / 100

    def takes(expected: float) -> bool:
        # Two decays in a row take `1 - (1 - expected / 2)**2`.
        return math.isclose(share, expected, rel_tol=_TOLERANCE + rate * decay)

    if takes(2 * rate * decay) and (number(group.get("momentum")) or 0) <= 0.98:
        return f"takes {share:.3g} of each weight in an update, which is twice lr * weight_decay"
    if is_in_gradient and takes(rate * decay):
        return "adds the weight decay to the gradient, and also takes it from the weight"
    if is_in_gradient and group.get("decoupled_weight_decay") is True:
        return "adds the weight decay to the gradient, although its settings say it is decoupled"
    if takes(decay) and not takes(rate * decay) and decay >= _LARGEST_DECAY_WITHOUT_RATE:
        return (
            f"takes {share:.3g} of each weight in every update, which is the weight decay "
            f"without the rate of {rate:.3g}"
        )
    return ""
