"""Measures an optimizer's updates as multiples of those that torch's would have made."""

import math
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.training.optimizer_families import Family, family_of, torch_directions
from ranktrace._analyzer.training.weight_changes import WeightChange

# An update has the direction of torch's if less than this share of it points elsewhere.
_MAX_RESIDUAL = 0.03
# LAMB's update has the norm of the weight times the rate, but for a small term in its denominator.
_SAME_NORM_TOLERANCE = 0.03


class UpdateMultiple(NamedTuple):
    """An update that has the direction of the one that torch's optimizer would make."""

    change: WeightChange
    number: int  # among the weight's updates, from 1
    factor: float  # its size over that of torch's

    @property
    def stated_rate(self) -> float:
        return float(self.change.group["lr"])

    @property
    def effective_rate(self) -> float:
        return self.factor * self.stated_rate


def multiples_of_torchs_update(
    family: Family, history: list[WeightChange]
) -> list[UpdateMultiple | None]:
    """Compare each update with torch's. None stands for one that has another direction."""
    multiples = []
    directions = torch_directions(family, history)
    for count, (change, direction) in enumerate(zip(history, directions, strict=True), start=1):
        factor = None
        if direction is not None and change.before and family_of(change.group) == family:
            factor = _factor_of(change, direction)
        multiples.append(UpdateMultiple(change, count, factor) if factor else None)
    return multiples


def _factor_of(change: WeightChange, direction: np.ndarray) -> float | None:
    assert change.before is not None
    rate = change.group["lr"]
    if change.norm * _MAX_RESIDUAL <= change.rounding:
        return None
    if math.isclose(change.norm, rate * change.before.norm, rel_tol=_SAME_NORM_TOLERANCE):
        return None  # LAMB and LARS move a weight by a share of its norm
    decay = change.group.get("weight_decay")
    if isinstance(decay, float):
        if decay * change.before.norm > np.linalg.norm(direction):
            return None  # the size of the update would say more about the decay than the rate
        direction = direction + decay * change.before.sketch
    expected = -rate * direction
    projection = float(change.sketch @ expected)
    if projection <= 0:
        return None
    factor = projection / float(expected @ expected)
    residual = float(np.linalg.norm(change.sketch - factor * expected))
    return factor if residual < _MAX_RESIDUAL * change.norm else None
