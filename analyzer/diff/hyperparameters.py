"""The hyperparameters that a step applied, compared across frameworks."""

import math
from collections.abc import Iterator
from typing import Any

from ranktrace._analyzer.compare.hyperparameters import (
    HyperparameterChange,
    ParamGroups,
    hyperparameter_changes,
)
from ranktrace._analyzer.trace.steps import Step

# These choose a kernel or keep a count, and frameworks set them as they need.
_OF_IMPLEMENTATION = frozenset(
    {"foreach", "fused", "capturable", "differentiable", "initial_lr", "step"}
)
_SAME = 1e-6  # a rate may have been a float32 tensor


def groups_of(step: Step) -> list[dict[str, Any]]:
    """Each distinct one once, since frameworks split groups and reorder them."""
    groups = [group for update in step.updates for group in update.hyperparameters]
    plain = ({k: v for k, v in group.items() if _matters(k, group)} for group in groups)
    return list({repr(group): group for group in plain}.values())


def _matters(key: str, group: dict[str, Any]) -> bool:
    is_idle = key == "decoupled_weight_decay" and not group.get("weight_decay")
    return key not in _OF_IMPLEMENTATION and not is_idle


def first_change(
    ours: ParamGroups, theirs: ParamGroups, *, exact: bool
) -> HyperparameterChange | None:
    def differences(a: ParamGroups, b: ParamGroups) -> Iterator[HyperparameterChange]:
        found = hyperparameter_changes(a, b)
        return (
            each for each in found if exact or math.isnan(each.distance) or each.distance > _SAME
        )

    def nearest(group: Any, others: ParamGroups, is_ours: bool) -> list[HyperparameterChange]:
        pairs = [([group], [other]) if is_ours else ([other], [group]) for other in others]
        return min((list(differences(*pair)) for pair in pairs), key=len, default=[])

    unmatched = [nearest(group, theirs, True) for group in ours]
    unmatched += [nearest(group, ours, False) for group in theirs]
    found = next((each[0] for each in unmatched if each), None)
    return next(differences(ours, theirs), found) if found and len(ours) == len(theirs) else found
