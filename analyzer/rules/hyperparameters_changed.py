"""Compares each parameter group's optimizer and hyperparameters with those of a good run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.param_groups import (
    ParamGroupHistory,
    ParamGroupPair,
    paired_param_groups,
)
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.compare.hyperparameters import (
    BETWEEN_RUNS,
    IMPLEMENTATION_KEYS,
    hyperparameter_changes,
)
from ranktrace._analyzer.compare.tolerance import HYPERPARAMETER_ROUNDING
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind

# Keeps the finding short. Further differences of one group are not shown.
_MAX_DIFFERENCES_PER_GROUP = 2
# How far a learning rate that the user has written down may be from the good run's.
_FIXED_RATE_TOLERANCE = 1e-3
# A warm-up of another length comes near its peak in other steps, so the peaks are only similar.
_SCHEDULED_RATE_TOLERANCE = 0.1


class _ChangedSetting(NamedTuple):
    name: str
    value: str
    good_value: str
    step: int


class _RatePair(NamedTuple):
    current: float
    good: float


@baseline_rule(
    "hyperparameters-changed",
    Category.SCHEDULE,
    explained_by=["schedule", "hyperparameters-differ", "hyperparameter-set-after-update"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Parameters have another optimizer, learning rate, weight decay or momentum than before.

    **Why it matters.** A setting that no longer reaches the optimizer, or a name filter that puts
    biases and norms into the wrong group, leaves a default in its place.

    **Fix.** See how the parameter groups are built. If the change is meant, ignore this rule.

    **Not reported.** A learning rate that is scaled with the number of ranks or with its root, and
    the choice of a fused or a `foreach` implementation.
    """
    all_groups = paired_param_groups(pair)
    groups_by_setting: dict[_ChangedSetting, list[ParamGroupPair]] = defaultdict(list)
    for groups in all_groups:
        for setting in islice(_changed_settings(pair, groups), _MAX_DIFFERENCES_PER_GROUP):
            groups_by_setting[setting].append(groups)

    parameter_count = sum(len(groups.parameters) for groups in all_groups)
    for setting, affected in groups_by_setting.items():
        names = []
        for groups in affected:
            names += names_of(groups.parameters)
        whose = "" if len(names) == parameter_count else f" of {some_of(names)}"
        yield Change(
            topic=setting.name,
            step=setting.step,
            tensors=names,
            message=f"The {setting.name}{whose} is {setting.value}, and {setting.good_value} in "
            "the good run.",
            sites=site(affected[0].current.optimizer)
            + pair.call_sites(setting.step, Kind.OPTIMIZER_STEP),
            remedy="Give the optimizer the settings and the parameter groups of the good run.",
        )


def _changed_settings(pair: RankPair, groups: ParamGroupPair) -> Iterator[_ChangedSetting]:
    step = groups.current.first_step
    optimizer = groups.current.optimizer.details["class"]
    good_optimizer = groups.good.optimizer.details["class"]
    if optimizer != good_optimizer:
        yield _ChangedSetting("optimizer", optimizer, good_optimizer, step)
        return
    if not pair.runs.same_start:
        return
    if rates := _changed_base_rate(pair, groups.current, groups.good):
        yield _ChangedSetting("learning rate", f"{rates.current:g}", f"{rates.good:g}", step)
    yield from _changed_constants(pair, groups.current, groups.good)


def _changed_constants(
    pair: RankPair, current: ParamGroupHistory, good: ParamGroupHistory
) -> Iterator[_ChangedSetting]:
    """Yield the hyperparameters, other than learning rates, that differ in some comparable step."""
    good_by_step = {current.first_step: good.initial}
    if pair.runs.same_plan:
        shared_steps = [step for step in current.by_step if step in good.by_step]
        good_by_step |= {step: good.by_step[step] for step in shared_steps}
    seen = set(IMPLEMENTATION_KEYS)
    for step, good_group in good_by_step.items():
        group = current.by_step[step]
        for change in hyperparameter_changes([good_group], [group], BETWEEN_RUNS):
            name = change.name
            if (
                name in seen
                or change.distance < HYPERPARAMETER_ROUNDING
                or isinstance(group[name], str)
            ):
                continue
            seen.add(name)
            if name == "lr" or name.endswith("_lr"):
                continue
            # What an optimizer keeps in its groups, or a schedule sets, varies in both runs.
            if current.is_constant(name) or good.is_constant(name):
                yield _ChangedSetting(name, change.new, change.old, step)


def _changed_base_rate(
    pair: RankPair, current: ParamGroupHistory, good: ParamGroupHistory
) -> _RatePair | None:
    """Return the learning rates that the user asked for, unless any estimate of them is equal."""
    if not current.learning_rates or not good.learning_rates:
        return None
    peaks = _RatePair(max(current.learning_rates.values()), max(good.learning_rates.values()))
    tolerance = _FIXED_RATE_TOLERANCE
    if declared := _declared_rates(current, good):
        estimates = [declared]
    elif _is_scheduled(current) or _is_scheduled(good):
        estimates = [peaks, *_starting_rates(current, good)]
        tolerance = _SCHEDULED_RATE_TOLERANCE
    else:
        estimates = [peaks]

    # The rate is commonly scaled with the number of ranks, or with its square root.
    growth = pair.current.rank.world_size / pair.good.rank.world_size
    for rates in estimates:
        for factor in (1, growth, math.sqrt(growth)):
            if math.isclose(rates.current, rates.good * factor, rel_tol=tolerance):
                return None
    return estimates[0]


def _declared_rates(current: ParamGroupHistory, good: ParamGroupHistory) -> _RatePair | None:
    """Return the base rates that torch's schedulers note in the groups, if both runs have them."""
    for name in ("max_lr", "initial_lr"):
        if name in current.initial and name in good.initial:
            rates = _RatePair(current.initial[name], good.initial[name])
            return rates if all(isinstance(rate, int | float) for rate in rates) else None
    return None


def _is_scheduled(group: ParamGroupHistory) -> bool:
    return len(set(group.learning_rates.values())) > 1


def _starting_rates(current: ParamGroupHistory, good: ParamGroupHistory) -> Iterator[_RatePair]:
    yield _RatePair(_first_nonzero_rate(current), _first_nonzero_rate(good))
    if "initial_lr" in current.initial or "initial_lr" in good.initial:
        yield _RatePair(_initial_rate(current), _initial_rate(good))


def _first_nonzero_rate(group: ParamGroupHistory) -> float:
    for rate in group.learning_rates.values():
        if rate:
            return rate
    return 0.0


def _initial_rate(group: ParamGroupHistory) -> float:
    name = "initial_lr" if "initial_lr" in group.initial else "lr"
    rate: float = group.initial[name]
    return rate
