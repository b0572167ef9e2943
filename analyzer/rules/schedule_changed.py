"""Compares the course of the learning rate with that of a good run."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, same_start
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.param_groups import ParamGroupPair, paired_param_groups
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules
from ranktrace._tracer.format.vocabulary import Kind

# Fewer steps show neither the shape of a schedule nor how often it advances.
_MIN_STEPS = 3
# Two learning rates of one step count as equal within 1%, or if both are practically zero.
_RATE_TOLERANCE = 0.01
_ZERO_RATE = 1e-12
# A smaller relative move of the rate from one step to the next is rounding.
_ROUNDING = 1e-9
# A shorter warm-up than this many steps may round to none at all.
_MIN_WARMUP_STEPS = 2
# Advances for each update. The gap between the bounds keeps a borderline pace from being reported.
_MAX_PER_EPOCH_PACE = 0.5
_MIN_PER_STEP_PACE = 0.75

_RISES = "rises"
_FALLS = "falls"

_Rates = dict[int, float]  # by step


class _ScheduleChange(NamedTuple):
    step: int
    message: str


class _RateMove(NamedTuple):
    step: int
    direction: str


@baseline_rule(
    "schedule-changed",
    Category.SCHEDULE,
    needs=[same_start],
    explained_by=[
        "schedule",
        "checkpoint",
        "hyperparameters-differ",
        "hyperparameter-set-after-update",
        "hyperparameters-changed",
        "checkpoints-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """The learning rate takes another course than in the good run.

    Runs of one length are compared step by step. Otherwise the schedule may be stretched, so its
    shape is compared: whether it rises or falls, and whether it advances with each update.

    **Why it matters.** A scheduler that is never stepped, a lost warm-up or a wrong horizon costs
    accuracy, and shows nowhere else.

    **Fix.** See where the scheduler is built, and how often it is stepped.

    **Not reported.** Cuts that follow a metric, and a schedule of which a short run sees only the
    beginning.
    """
    for groups in paired_param_groups(pair):
        if change := _changed_schedule(pair, groups):
            yield Change(
                topic="rate",
                step=change.step,
                message=change.message,
                sites=_scheduler_sites(pair, change.step) + site(groups.current.optimizer),
                remedy="Build the scheduler as the good run does, and step it as often.",
            )
            return


def _scheduler_sites(pair: RankPair, step: int) -> list[Site]:
    update = pair.call_sites(step, Kind.OPTIMIZER_STEP)
    if schedules := lr_schedules(pair.current.rank):
        return site(schedules[0].origin) + site(schedules[0].advances[0]) + update
    if good_schedules := lr_schedules(pair.good.rank):
        return update + pair.matching_site(good_schedules[0].origin, "is never stepped")
    return update


def _changed_schedule(pair: RankPair, groups: ParamGroupPair) -> _ScheduleChange | None:
    rates = groups.current.learning_rates
    good_rates = groups.good.learning_rates
    if len(rates) < 2 or len(good_rates) < 2:
        return None
    if change := _lost_scheduler(pair):
        return change
    # If the runs are equal up to a hyperparameter, then so were any metrics that decide it.
    has_same_metrics = pair.divergence_at(DivergenceStage.SETTINGS) is not None
    if not has_same_metrics and _may_follow_a_metric(pair, rates, good_rates):
        return None
    if pair.runs.same_plan and rates.keys() == good_rates.keys():
        return _compare_step_by_step(rates, good_rates, allow_factor=not _same_base_rate(groups))
    if not _compare_step_by_step(rates, good_rates, allow_factor=True):
        return None
    # The schedule may be stretched to another length, so only coarser differences count.
    return _compare_shapes(rates, good_rates) or _compare_paces(pair)


def _same_base_rate(groups: ParamGroupPair) -> bool:
    """Return whether torch's schedulers have noted the same initial rate in both runs."""
    return bool(
        groups.current.initial.get("initial_lr", 0) == groups.good.initial.get("initial_lr", 1)
    )


def _lost_scheduler(pair: RankPair) -> _ScheduleChange | None:
    """Report a run that steps no scheduler, although it lasts long enough to have done so."""
    good_schedules = lr_schedules(pair.good.rank)
    if not good_schedules or lr_schedules(pair.current.rank):
        return None
    good = good_schedules[0]
    first = good.advances[0]
    # A scheduler that advances once in an epoch is due in the same step only with the same data.
    advances_each_update = len(good.updates) > 2 and len(good.advances) >= len(good.updates) - 1
    is_due = advances_each_update or pair.runs.same_data_size
    if not is_due or first.step >= pair.runs.current.step_count:
        return None
    message = f"No scheduler is stepped. The good run steps one{pair.good_location(first)}."
    return _ScheduleChange(first.step, message)


def _may_follow_a_metric(pair: RankPair, rates: _Rates, good_rates: _Rates) -> bool:
    """Return whether both runs give a scheduler a value, or set the rate only after evaluating."""
    schedules = lr_schedules(pair.current.rank)
    good_schedules = lr_schedules(pair.good.rank)
    if schedules or good_schedules:
        return _takes_an_argument(schedules) and _takes_an_argument(good_schedules)
    return _follows_evaluation(pair.current, rates) and _follows_evaluation(pair.good, good_rates)


def _takes_an_argument(schedules: list[LrSchedule]) -> bool:
    return any(not schedule.counts_own_steps for schedule in schedules)


def _follows_evaluation(matched: MatchedRank, rates: _Rates) -> bool:
    evaluating = {forward.step for forward in matched.forwards if not forward.details["training"]}
    moving = {move.step for move in _moves(rates)}
    return moving <= evaluating and len(evaluating) < len(rates)


def _compare_step_by_step(
    rates: _Rates, good_rates: _Rates, *, allow_factor: bool
) -> _ScheduleChange | None:
    """Find the first step with another rate. A constant factor may be just another base rate."""
    steps = [step for step in rates if step in good_rates]

    def differing_steps(factor: float) -> list[int]:
        return [step for step in steps if not _is_same_rate(rates[step], good_rates[step] * factor)]

    differing = differing_steps(1)
    if not differing:
        return None
    peak = max(rates[step] for step in steps)
    good_peak = max(good_rates[step] for step in steps)
    if allow_factor and peak and good_peak and not differing_steps(peak / good_peak):
        return None
    first = differing[0]
    last = steps[-1]
    message = (
        f"The learning rate is {rates[first]:.3g}, and {good_rates[first]:.3g} in the good run."
    )
    if last > first:
        message += f" In step {last} they are {rates[last]:.3g} and {good_rates[last]:.3g}."
    return _ScheduleChange(first, message)


def _is_same_rate(rate: float, other: float) -> bool:
    return math.isclose(rate, other, rel_tol=_RATE_TOLERANCE, abs_tol=_ZERO_RATE)


def _moves(rates: _Rates) -> list[_RateMove]:
    moves = []
    for (_, previous), (step, rate) in pairwise(rates.items()):
        if not math.isclose(rate, previous, rel_tol=_ROUNDING):
            moves.append(_RateMove(step, _RISES if rate > previous else _FALLS))
    return moves


class _ScheduleShape:
    """The course of a learning rate, without its values: it rises and then falls, for example."""

    def __init__(self, rates: _Rates) -> None:
        self.length = len(rates)
        self.moves = _moves(rates)
        self.phases = [direction for direction, _ in groupby(move.direction for move in self.moves)]

    def __str__(self) -> str:
        return " and then ".join(self.phases[:2]) or "stays as it is"

    @property
    def moves_in_most_steps(self) -> bool:
        return 2 * len(self.moves) >= self.length

    def drop_warmup_unless_due_in(self, other: "_ScheduleShape") -> None:
        """Drop a warm-up that, as a share of the other run's length, may round to nothing."""
        directions = [move.direction for move in self.moves]
        if _FALLS not in directions or _RISES in other.phases:
            return
        warmup_steps = directions.index(_FALLS)
        if warmup_steps and warmup_steps * other.length < _MIN_WARMUP_STEPS * self.length:
            self.phases = self.phases[1:]


def _compare_shapes(rates: _Rates, good_rates: _Rates) -> _ScheduleChange | None:
    """Find rates that start in opposite directions, or that keep moving in only one run."""
    if min(len(rates), len(good_rates)) < _MIN_STEPS:
        return None
    shape = _ScheduleShape(rates)
    good_shape = _ScheduleShape(good_rates)
    shape.drop_warmup_unless_due_in(good_shape)
    good_shape.drop_warmup_unless_due_in(shape)
    first_move = min((move.step for move in shape.moves + good_shape.moves), default=0)
    if shape.phases and good_shape.phases:
        differs = shape.phases[0] != good_shape.phases[0]
    else:
        both_go_beyond_it = first_move < min(max(rates), max(good_rates))
        one_keeps_moving = shape.moves_in_most_steps or good_shape.moves_in_most_steps
        differs = one_keeps_moving and both_go_beyond_it
    if not differs:
        return None
    return _ScheduleChange(
        first_move, f"The learning rate {shape}. In the good run it {good_shape}."
    )


def _compare_paces(pair: RankPair) -> _ScheduleChange | None:
    """Find a scheduler that advances with each update in one run, and rarely in the other."""
    schedules = lr_schedules(pair.current.rank)
    good_schedules = lr_schedules(pair.good.rank)
    if not schedules or not good_schedules:
        return None
    current = schedules[0]
    good = good_schedules[0]
    if min(len(current.updates), len(good.updates)) < _MIN_STEPS:
        return None
    slower, faster = sorted(len(each.advances) / len(each.updates) for each in (current, good))
    if slower > _MAX_PER_EPOCH_PACE or faster < _MIN_PER_STEP_PACE:
        return None
    return _ScheduleChange(
        min(current.advances[0].step, good.advances[0].step),
        f"The scheduler advances {len(current.advances)} times in {len(current.updates)} updates, "
        f"and in the good run {len(good.advances)} times in {len(good.updates)}.",
    )
