"""The families of optimizers: how far an update of each can move a weight, and how torch's does.

A family is known by the hyperparameters of a parameter group. One with a number that no family has
is another method, of which nothing is assumed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from ranktrace._analyzer.training.weight_changes import WeightChange

Group = Mapping[str, Any]


class Family(StrEnum):
    """A kind of update rule. The values appear in messages."""

    SGD = "SGD"
    ADAM = "Adam"
    SIGN = "a sign method"  # such as Lion
    RMSPROP = "RMSprop"
    ADAGRAD = "Adagrad"


# The numbers that each family needs, and those that it may have besides.
_HYPERPARAMETERS = {
    Family.SGD: (set(), {"momentum", "dampening"}),
    Family.ADAM: ({"betas", "eps"}, set()),
    Family.SIGN: ({"betas"}, set()),
    Family.RMSPROP: ({"alpha", "eps"}, {"momentum"}),
    Family.ADAGRAD: ({"eps"}, {"lr_decay", "initial_accumulator_value"}),
}
# Any family may have these, and schedulers add the others.
_COMMON = {"lr", "weight_decay", "step"}
_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}


def family_of(group: Group) -> Family | None:
    """Return the family of a parameter group, or None if it is unknown or has no positive rate."""
    if not _is_number(group.get("lr")) or group["lr"] <= 0:
        return None
    numbers = {name for name, value in group.items() if _is_number(value)}
    if betas_of(group):
        numbers = (numbers - {"beta1", "beta2"}) | {"betas"}
    elif "betas" in group:
        return None
    numbers -= _COMMON | _OF_SCHEDULERS
    for family, (needed, optional) in _HYPERPARAMETERS.items():
        if needed <= numbers <= needed | optional:
            return family
    return None


def betas_of(group: Group) -> tuple[float, float] | None:
    """Return the decay rates of a group's two moving averages, if it has them."""
    betas = group.get("betas") or [group.get("beta1"), group.get("beta2")]
    if not isinstance(betas, list) or len(betas) != 2:
        return None
    if not all(_is_number(beta) and 0 <= beta < 1 for beta in betas):
        return None
    return float(betas[0]), float(betas[1])


def uncorrected_ratio(group: Group, count: int) -> float:
    """Return by what factor Adam's update number `count` differs without bias correction."""
    first, second = betas_of(group) or (0.0, 0.0)
    return (1 - first**count) / math.sqrt(1 - second**count)


def largest_change(family: Family, history: Sequence[WeightChange]) -> float | None:
    """Return a bound on the norm of the last of a weight's changes, or None if there is none.

    It holds for the relatives of a family that have the same hyperparameters too: Adam without bias
    correction, LAMB, which moves by a share of the weight, and RAdam, which begins as SGD.
    """
    change = history[-1]
    group = change.group
    per_element = _largest_step_of_an_element(family, group)
    if per_element is None or change.before is None:
        return None
    gradient_norm = max(each.gradient.norm for each in history)
    step = max(per_element * math.sqrt(change.elements), change.before.norm, gradient_norm)
    # A momentum buffer may hold the rates of earlier updates.
    rate = (
        max(_number(each.group, "lr") for each in history) if "momentum" in group else group["lr"]
    )
    return float(rate * (step + _number(group, "weight_decay") * change.before.norm))


def largest_change_of_torchs(family: Family, history: Sequence[WeightChange]) -> float | None:
    """Return such a bound for SGD with momentum, or Adagrad, that began as torch's does.

    Their hyperparameters alone promise nothing, since Muon and Newton's method have them too.
    """
    change = history[-1]
    group = change.group
    rate = max(_number(each.group, "lr") for each in history)
    decay = _number(group, "weight_decay")
    if family == Family.ADAGRAD:
        return rate * (math.sqrt(change.elements) + decay * change.after.norm)
    if family != Family.SGD or not _number(group, "momentum"):
        return None
    velocity = 0.0
    for each in history:
        velocity *= _number(each.group, "momentum")
        velocity += each.gradient.norm + decay * each.after.norm
    return rate * (velocity + change.gradient.norm)  # Nesterov's form adds the gradient again


def _largest_step_of_an_element(family: Family, group: Group) -> float | None:
    """Return the most that an element can move, over the rate, if the family limits that."""
    if family in (Family.ADAM, Family.SIGN):  # the latter may be Adam with a fixed `eps`
        first, second = betas_of(group) or (0.0, 0.0)
        if first**2 >= second:
            return None
        # By the Cauchy-Schwarz inequality, the limit of the first moment over the second's root.
        return max(1.0, (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second)))
    if family == Family.RMSPROP:
        alpha, momentum = group["alpha"], _number(group, "momentum")
        if not (0 <= alpha < 1 and 0 <= momentum < 1) or group.get("centered"):
            return None
        return 1 / math.sqrt(1 - alpha) / (1 - momentum)
    return None


def torch_directions(
    family: Family, history: Sequence[WeightChange]
) -> Iterator[np.ndarray | None]:
    """Yield for each update the sketch that torch's optimizer would subtract at a rate of 1.

    `history` must begin with the optimizer's first update. Weight decay is left out, since
    optimizers differ in where they add it. None stands for a direction that cannot be worked out:
    only SGD is linear, so the other families need a tensor whose sketch is exact.
    """
    first_moment = np.zeros(1)
    second_moment = np.zeros(1)
    for count, change in enumerate(history, start=1):
        group = change.group
        gradient = change.gradient.sketch
        if group.get("maximize"):
            gradient = -gradient
        if family == Family.SGD:
            momentum = _number(group, "momentum")
            dampening = _number(group, "dampening") if count > 1 and momentum else 0.0
            first_moment = momentum * first_moment + (1 - dampening) * gradient
            yield gradient + momentum * first_moment if group.get("nesterov") else first_moment
        elif not change.is_exact:
            yield None
        elif family == Family.ADAM:
            first, second = betas_of(group) or (0.0, 0.0)
            first_moment = first * first_moment + (1 - first) * gradient
            second_moment = second * second_moment + (1 - second) * gradient**2
            root = np.sqrt(second_moment / (1 - second**count))
            yield _divide(first_moment / (1 - first**count), root + group["eps"])
        elif family == Family.SIGN:
            first, second = betas_of(group) or (0.0, 0.0)
            yield np.sign(first * first_moment + (1 - first) * gradient)
            first_moment = second * first_moment + (1 - second) * gradient
        elif family == Family.RMSPROP:
            second_moment = group["alpha"] * second_moment + (1 - group["alpha"]) * gradient**2
            scaled = _divide(gradient, np.sqrt(second_moment) + group["eps"])
            first_moment = _number(group, "momentum") * first_moment + scaled
            yield first_moment
        else:
            second_moment = second_moment + gradient**2
            yield _divide(gradient, np.sqrt(second_moment) + group["eps"])


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """A sketch has zeros where a tensor has fewer than 32 numbers, and `eps` may be 0."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, 1.0))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _number(group: Group, name: str) -> float:
    return float(group[name]) if _is_number(group.get(name)) else 0.0
