import math
from collections.abc import Iterator
from itertools import groupby, pairwise

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, same_start
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.param_groups import ParamGroupHistory, paired_histories
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules
from ranktrace._tracer.format.vocabulary import Kind

Rates = dict[int, float]
_FEWEST_STEPS = 3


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
    for ours, theirs in paired_histories(pair):
        if len(ours.rates) > 1 and len(theirs.rates) > 1 and (found := _change(pair, ours, theirs)):
            step, message = found
            own, good = (next(iter(lr_schedules(s.rank)), None) for s in (pair.ours, pair.theirs))
            update = pair.landmarks(step, Kind.OPTIMIZER_STEP)
            if own:
                sites = site(own.origin) + site(own.advances[0]) + update
            else:
                sites = update + pair.same_line(good.origin if good else None, "is never stepped")
            yield Change(
                topic="rate",
                step=step,
                message=message,
                sites=sites + site(ours.origin),
                remedy="Build the scheduler as the good run does, and step it as often.",
            )
            return


def _change(
    pair: RankPair, ours: ParamGroupHistory, theirs: ParamGroupHistory
) -> tuple[int, str] | None:
    own, good = lr_schedules(pair.ours.rank), lr_schedules(pair.theirs.rank)
    if good and not own and _is_due(pair, good[0]):
        first = good[0].advances[0]
        return first.step, f"No scheduler is stepped. The good run steps one{pair.place(first)}."
    has_same_metric = pair.parting_at(DivergenceStage.SETTINGS)
    if _may_follow_a_metric(pair, own, good, ours.rates, theirs.rates) and not has_same_metric:
        return None
    if pair.runs.same_plan and ours.rates.keys() == theirs.rates.keys():
        is_same_base = ours.first.get("initial_lr", 0) == theirs.first.get("initial_lr", 1)
        return _step_by_step(ours.rates, theirs.rates, may_scale=not is_same_base)
    if not _step_by_step(ours.rates, theirs.rates, may_scale=True):
        return None
    return _by_shape(pair, ours.rates, theirs.rates) or _by_pace(own, good)


def _is_due(pair: RankPair, good: LrSchedule) -> bool:
    first, is_each_update = good.advances[0].step, len(good.advances) >= len(good.updates) - 1 > 1
    return first < pair.runs.run.step_count and (is_each_update or pair.runs.same_data_size)


def _may_follow_a_metric(
    pair: RankPair, own: list[LrSchedule], good: list[LrSchedule], ours: Rates, theirs: Rates
) -> bool:
    """A scheduler is told one, or the program changes the rate only after it has evaluated."""
    if own or good:
        return all(any(not each.counts_own_steps for each in found) for found in (own, good))
    return _follows_evaluation(pair.ours, ours) and _follows_evaluation(pair.theirs, theirs)


def _follows_evaluation(side: MatchedRank, rates: Rates) -> bool:
    evaluations = {each.step for each in side.forwards if not each.details["training"]}
    return {step for step, _ in _moves(rates)} <= evaluations and len(evaluations) < len(rates)


def _step_by_step(ours: Rates, theirs: Rates, *, may_scale: bool) -> tuple[int, str] | None:
    """A constant factor may be another base rate, and no other schedule."""
    steps = [step for step in ours if step in theirs]
    peaks = [max((rates[step] for step in steps), default=0) for rates in (ours, theirs)]

    def first_miss(factor: float) -> int | None:
        fits = (
            math.isclose(ours[n], theirs[n] * factor, rel_tol=0.01, abs_tol=1e-12) for n in steps
        )
        return next((step for step, fit in zip(steps, fits, strict=True) if not fit), None)

    step = first_miss(1)
    if step is None or (may_scale and all(peaks) and first_miss(peaks[0] / peaks[1]) is None):
        return None
    last = steps[-1]
    later = f" In step {last} they are {ours[last]:.3g} and {theirs[last]:.3g}." * (last > step)
    return step, (
        f"The learning rate is {ours[step]:.3g}, and {theirs[step]:.3g} in the good run.{later}"
    )


def _moves(rates: Rates) -> list[tuple[int, str]]:
    return [
        (step, "rises" if rate > before else "falls")
        for (_, before), (step, rate) in pairwise(rates.items())
        if not math.isclose(rate, before, rel_tol=1e-9)
    ]


def _by_shape(pair: RankPair, ours: Rates, theirs: Rates) -> tuple[int, str] | None:
    moves = [_moves(rates) for rates in (ours, theirs)]
    shapes = [[way for way, _ in groupby(way for _, way in each)] for each in moves]
    if min(len(ours), len(theirs)) < _FEWEST_STEPS:
        return None
    for one, other in ((0, 1), (1, 0)):
        # A warm-up that is a share of the run may round to nothing in a shorter one.
        lengths = (len(ours), len(theirs))
        rising = next((n for n, (_, way) in enumerate(moves[one]) if way == "falls"), None)
        if rising and rising * lengths[other] < 2 * lengths[one] and "rises" not in shapes[other]:
            shapes[one] = shapes[one][1:]
    first = min((each[0][0] for each in moves if each), default=0)
    is_steady = [
        2 * len(each) >= len(rates) for each, rates in zip(moves, (ours, theirs), strict=True)
    ]
    if shapes[0] and shapes[1]:
        differs = shapes[0][0] != shapes[1][0]
    else:
        differs = any(is_steady) and first < min(max(ours), max(theirs))
    words = [" and then ".join(shape[:2]) or "stays as it is" for shape in shapes]
    if differs:
        return first, f"The learning rate {words[0]}. In the good run it {words[1]}."
    return None


def _by_pace(own: list[LrSchedule], good: list[LrSchedule]) -> tuple[int, str] | None:
    if not (own and good):
        return None
    paces = [len(each.advances) / max(len(each.updates), 1) for each in (own[0], good[0])]
    is_slow = [pace <= 0.5 for pace in paces]
    counts = [len(each.updates) for each in (own[0], good[0])]
    if is_slow[0] == is_slow[1] or max(paces) < 0.75 or min(counts) < _FEWEST_STEPS:
        return None
    return min(each.advances[0].step for each in (own[0], good[0])), (
        f"The scheduler advances {len(own[0].advances)} times in {counts[0]} updates, and in the "
        f"good run {len(good[0].advances)} times in {counts[1]}."
    )
