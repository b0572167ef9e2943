"""Compares the hyperparameters of optimizers' parameter groups."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

ParamGroups = Sequence[Mapping[str, Any]]


class HyperparameterChange(NamedTuple):
    name: str  # `lr`, or `group1.lr` where there are several groups
    old: str
    new: str
    distance: float  # relative; NaN for what is not a number


def hyperparameter_changes(before: ParamGroups, after: ParamGroups) -> list[HyperparameterChange]:
    """Only what both sides have is compared, since wrappers add and drop keys."""
    found = []
    for index, (old, new) in enumerate(zip(before, after, strict=False)):
        for key in old:
            if key in new and old[key] != new[key] and repr(old[key]) != repr(new[key]):
                name = f"group{index}.{key}" if len(before) > 1 else key
                found.append(
                    HyperparameterChange(
                        name, *_shown(old[key], new[key]), _distance(old[key], new[key])
                    )
                )
    return found


def _shown(old: Any, new: Any) -> tuple[str, str]:
    """Short, unless that would make them look equal."""
    short = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in (old, new)]
    return (short[0], short[1]) if short[0] != short[1] else (repr(old), repr(new))


def _distance(old: Any, new: Any) -> float:
    if isinstance(old, int | float) and isinstance(new, int | float):
        return abs(old - new) / (max(abs(old), abs(new)) or math.nan)  # 0 beside NaN
    return math.nan
