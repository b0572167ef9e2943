"""The optimizer behind an update: where it was constructed, and the hyperparameters it applied."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ranktrace._analyzer.trace.events import OptimizerEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind


def optimizer_declaration(rank: Rank, update: Update) -> OptimizerEvent | None:
    """Return the event that introduces an update's optimizer. Its line is the constructor's."""
    if update.skipped:
        return None
    step_call = update.inner_steps[0]
    for declaration in between(rank.of_kind(Kind.OPTIMIZER), before=step_call.seq)[::-1]:
        if declaration.subject == step_call.subject:
            return declaration
    return None


def param_group_of(rank: Rank, update: Update, parameter: TensorKey) -> Mapping[str, Any]:
    """Return the hyperparameters that an update applied to a parameter, or none if unknown."""
    declaration = optimizer_declaration(rank, update)
    if declaration is None:
        return {}
    members_of_groups = declaration.details["parameters"]
    for members, group in zip(members_of_groups, update.hyperparameters, strict=False):
        if list(parameter) in members:
            return group
    return {}


def learning_rate_for(rank: Rank, update: Update, parameter: TensorKey) -> float:
    """Return the learning rate that an update applied to a parameter, or 0 if it is unknown."""
    rate = param_group_of(rank, update, parameter).get("lr")
    return float(rate) if isinstance(rate, int | float) else 0.0


def highest_rate(update: Update) -> float:
    """Return the highest learning rate among an update's parameter groups, or NaN."""
    return highest_number(group.get("lr") for group in update.hyperparameters)


def highest_number(rates: Iterable[object]) -> float:
    """Return the highest rate, or NaN if none is a number, as when an optimizer sets its own."""
    return max((rate for rate in rates if isinstance(rate, int | float)), default=math.nan)
