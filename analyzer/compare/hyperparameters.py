"""Compares optimizers' parameter groups for diffs and rules, and says which keys count."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ranktrace._analyzer.compare.tolerance import HYPERPARAMETER_ROUNDING
from ranktrace._analyzer.trace.steps import Step

ParamGroups = Sequence[Mapping[str, Any]]

# The keys of torch's optimizers that change what an update computes.
TRAINING_KEYS = (
    "lr",
    "betas",
    "eps",
    "weight_decay",
    "momentum",
    "alpha",
    "amsgrad",
    "centered",
    "dampening",
    "lr_decay",
    "maximize",
    "momentum_decay",
    "nesterov",
    "rho",
)
# These choose a kernel or keep a count, and frameworks set them as they need.
IMPLEMENTATION_KEYS = frozenset(
    {"foreach", "fused", "capturable", "differentiable", "initial_lr", "step"}
)
# These only name a group or its parameters.
_LABEL_KEYS = frozenset({"name", "param_names"})


class KeyScope(Enum):
    """Which keys of a parameter group count in a comparison."""

    EVERY_KEY = auto()
    # An unknown key may be a setting of another library's optimizer, so only labels do not count.
    BETWEEN_RUNS = auto()
    # An unknown key may as well be a statistic that each rank keeps for itself.
    BETWEEN_RANKS = auto()

    def counts(self, key: str) -> bool:
        """Whether it is a difference if this key has two values."""
        if self is KeyScope.BETWEEN_RANKS:
            return key in TRAINING_KEYS
        return self is KeyScope.EVERY_KEY or key not in _LABEL_KEYS


BETWEEN_RUNS = KeyScope.BETWEEN_RUNS
BETWEEN_RANKS = KeyScope.BETWEEN_RANKS


class HyperparameterChange(NamedTuple):
    """One key of a parameter group that has two values, which are formatted for display."""

    name: str  # `lr`, or `group1.lr` where there are several groups
    old: str
    new: str
    distance: float  # relative; NaN for what is not a number


def hyperparameter_changes(
    before: ParamGroups, after: ParamGroups, scope: KeyScope = KeyScope.EVERY_KEY
) -> list[HyperparameterChange]:
    """Compare parameter groups in their order.

    Only the keys that both sides have are compared, since wrappers add and drop keys.
    """
    changes = []
    for index, (old_group, new_group) in enumerate(zip(before, after, strict=False)):
        for key, old in old_group.items():
            new = new_group.get(key, old)
            if old == new or repr(old) == repr(new):  # a NaN is equal only as text
                continue
            if scope.counts(key):
                name = f"group{index}.{key}" if len(before) > 1 else key
                changes.append(_change(name, old, new))
    return changes


def _change(name: str, old: Any, new: Any) -> HyperparameterChange:
    old_text, new_text = _short_text(old), _short_text(new)
    if old_text == new_text:
        old_text, new_text = repr(old), repr(new)
    return HyperparameterChange(name, old_text, new_text, _relative_distance(old, new))


def _short_text(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _relative_distance(old: Any, new: Any) -> float:
    if not isinstance(old, int | float) or not isinstance(new, int | float):
        return math.nan
    larger = max(abs(old), abs(new))  # 0 if that stands beside a NaN
    return abs(old - new) / larger if larger else math.nan


def distinct_groups(steps: Iterable[Step]) -> list[dict[str, Any]]:
    """Return the parameter groups that these steps applied, in a form that all frameworks share.

    Frameworks split groups, so equal ones are given once, and without the implementation's keys.
    """
    distinct = {}
    for step in steps:
        for update in step.updates:
            for group in update.hyperparameters:
                portable = {key: group[key] for key in group if _is_portable(key, group)}
                distinct[repr(portable)] = portable
    return list(distinct.values())


def _is_portable(key: str, group: Mapping[str, Any]) -> bool:
    has_no_effect = key == "decoupled_weight_decay" and not group.get("weight_decay")
    return key not in IMPLEMENTATION_KEYS and not has_no_effect


def first_change_in_any_order(
    ours: ParamGroups, theirs: ParamGroups, *, exact: bool
) -> HyperparameterChange | None:
    """Return a change if either side has a group that the other lacks, in whichever position.

    Unless `exact`, values that differ only by rounding are equal.
    """

    def changes(before: ParamGroups, after: ParamGroups) -> list[HyperparameterChange]:
        found = hyperparameter_changes(before, after, BETWEEN_RUNS)
        if exact:
            return found
        return [change for change in found if not change.distance <= HYPERPARAMETER_ROUNDING]

    # For each group, how it differs from each group of the other side.
    candidates = []
    for group in ours:
        candidates.append([changes([group], [other]) for other in theirs])
    for group in theirs:
        candidates.append([changes([other], [group]) for other in ours])

    for from_each in candidates:
        from_nearest = min(from_each, key=len, default=None)
        if from_nearest:
            # If the groups pair up by position, the change can be named with its group.
            by_position = changes(ours, theirs) if len(ours) == len(theirs) else []
            return (by_position or from_nearest)[0]
    return None
