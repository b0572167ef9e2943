"""Finds updates that come after the learning rate has reached 0, or its schedule's stated end."""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.steps import Step, by_segment
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.lr_schedules import (
    LrSchedule,
    attached_scheduler,
    lr_schedules,
    rate_after,
)
from ranktrace._analyzer.training.optimizers import highest_rate, optimizer_declaration
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# Many schedules reach their end with the last update, so one update there is no fault.
_MIN_LATE_UPDATES = 2
# Shares of the peak rate. The first is 0 but for rounding. The second still moves nothing, but a
# healthy decay ends there too, so it counts only if it lasts for a quarter of the run.
_ZERO = 1e-12
_NEGLIGIBLE = 1e-5
_LONG_SHARE_OF_RUN = 0.25
# With this many rounds or more, a last round at a rate of 0 wastes little of the run.
_MIN_ROUNDS = 10

_FALLEN_TO_ZERO = "The learning rate has fallen to 0"


@rule(
    "schedule-spent",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.optimizer],
    explained_by=["scheduler-too-fast"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Training goes on after the learning-rate schedule has run out.

    **Why it matters.** At a rate of 0 the remaining steps do nothing. Past its end a cosine
    rises again. A rate that is next to 0 for the last quarter of the run counts too, as does one
    that is set by hand or never leaves 0.

    ```python
    total = epochs * (len(dataset) // batch_size)  # the loader also yields a short batch
    ```

    **Fix.** Lay the schedule out for the number of updates that the run makes.

    **Not reported.** A warm-up from 0, 0 after the last update, and schedules that restart or are
    rewound. Nor is a rate that is set by hand for ten or more rounds of updates and is 0 in just
    the last, as with stable-baselines3's linear schedules.
    """
    faults = [_of_a_scheduler(rank, schedule) for schedule in lr_schedules(rank)]
    if any(faults):
        yield from filter(None, faults)
        return
    for steps in by_segment(rank.steps):
        if fault := _of_applied_rates(rank, steps):
            yield fault
            return


def _of_a_scheduler(rank: Rank, schedule: LrSchedule) -> Fault | None:
    updates = [update for update in schedule.updates if not update.skipped]
    sites = site(schedule.origin, "is too short") + site(schedule.advances[-1])
    late = _updates_after_rising_again(schedule, updates)
    if len(late) >= _MIN_LATE_UPDATES:
        what = f"The schedule ends at its step {schedule.horizon}, and then rises again"
        return _fault(rank, what, late, len(updates), sites)
    late = _last_updates_below(_NEGLIGIBLE, updates)
    if len(late) < _LONG_SHARE_OF_RUN * len(updates) or not schedule.counts_own_steps:
        late = _last_updates_below(_ZERO, updates)
    if len(late) >= _MIN_LATE_UPDATES:
        return _fault(rank, _FALLEN_TO_ZERO, late, len(updates), sites)
    return None


def _of_applied_rates(rank: Rank, steps: list[Step]) -> Fault | None:
    """Judge the rates of one segment, however they were set.

    All optimizers count together, since one may be held at 0 on purpose while another trains.
    """
    updates = []
    for step in steps:
        updates += [update for update in step.updates if not update.skipped]
    late = _last_updates_below(_ZERO, updates)
    if len({update.step for update in late}) >= _MIN_LATE_UPDATES:
        # A schedule is laid out in the updates of one optimizer.
        optimizers = late[0].optimizers
        own = [update for update in updates if update.optimizers == optimizers]
        own_late = [update for update in late if update.optimizers == optimizers]
        if _is_last_round(own_late, own):
            return None
        return _fault(rank, _FALLEN_TO_ZERO, own_late, len(own), [])
    if len(updates) > _MIN_LATE_UPDATES and all(highest_rate(update) == 0 for update in updates):
        return _never_leaves_zero(rank, updates)
    return None


def _last_updates_below(share: float, updates: list[Update]) -> list[Update]:
    """Return the last updates whose rate is at most a share of the peak, unless that is 0 too."""
    rates = [highest_rate(update) for update in updates]
    peak = max(rates, default=0)
    count = len(list(takewhile(lambda rate: rate <= share * peak, reversed(rates))))
    return updates[len(updates) - count :] if peak > 0 else []


def _updates_after_rising_again(schedule: LrSchedule, updates: list[Update]) -> list[Update]:
    """Return the updates after a low at the schedule's stated end, if the rate rises from there."""
    if not schedule.horizon:
        return []
    for end, following in pairwise(schedule.advances):
        if end.outcome["position"] != schedule.horizon:
            continue
        if (following.outcome["position"] or 0) <= schedule.horizon:
            continue  # the scheduler was rewound, as by loading an earlier checkpoint
        low = rate_after(end)
        early = [update for update in updates if update.call.seq < end.seq]
        has_fallen = bool(early) and highest_rate(early[-1]) > low
        return updates[len(early) :] if has_fallen and rate_after(following) > low else []
    return []


def _is_last_round(late: list[Update], updates: list[Update]) -> bool:
    """Return whether the rate is 0 for no longer than the rate before it was briefly kept.

    Reinforcement learning sets the rate once for each round of updates, from the share of the
    environment steps that remains. That share is 0 in the last round.
    """
    rates = [highest_rate(update) for update in updates[: len(updates) - len(late)]]
    if not rates or any(highest_rate(update) < 0 for update in late):
        return False
    round_length = len(list(takewhile(lambda rate: rate == rates[-1], reversed(rates))))
    return len(late) <= round_length and _MIN_ROUNDS * round_length <= len(updates)


def _fault(rank: Rank, what: str, late: list[Update], total: int, sites: list[Site]) -> Fault:
    return Fault(
        step=late[0].step,
        ranks=[rank.number],
        message=f"{what}, but training goes on.",
        sites=sites + site(late[0].call),
        consequence=f"As a result {len(late)} of {counted(total, 'update')} came after the "
        "schedule's end.",
        remedy=f"Lay the schedule out for all {total} updates.",
    )


def _never_leaves_zero(rank: Rank, updates: list[Update]) -> Fault:
    remedy = "If a warm-up begins at 0, advance its scheduler after every update."
    if len(rank.of_kind(Kind.SCHEDULER_STEP)) > 1:
        remedy = "The scheduler does advance. Look at the base rate and the schedule's lengths."
    return Fault(
        step=updates[0].step,
        ranks=[rank.number],
        message=f"The learning rate is 0 in all {len(updates)} updates.",
        sites=site(updates[0].call)
        + site(attached_scheduler(rank, updates[0]), "sets the rate")
        + site(optimizer_declaration(rank, updates[0])),
        remedy=remedy,
    )
