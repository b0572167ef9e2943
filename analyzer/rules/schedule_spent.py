import math
from collections.abc import Iterator
from itertools import takewhile

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..rule import rule
from ..run import Run
from ..schedules import Schedule, schedules
from ..updates import Update
from ..words import counted

_LEAST_UPDATES = 2


@rule(
    "schedule-spent",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.scheduler],
    explained_by=["scheduler-too-fast"],
)
def check(run: Run) -> Iterator[Fault]:
    """Training goes on after the learning-rate schedule has run out.

    **Why it matters.** At a rate of 0 the remaining steps do nothing. Past its `T_max` a cosine
    rises again.

    ```python
    total = epochs * (len(dataset) // batch_size)  # the loader also yields a short batch
    ```

    **Fix.** Lay the schedule out for the number of updates that the run makes.

    **Not reported.** A warm-up from 0, 0 after the last update, and schedules that restart.
    """
    for rank in run.ranks.values():
        for schedule in schedules(rank):
            updates = [update for update in schedule.updates if not update.skipped]
            idle, overrun = _at_zero(updates), _past_the_cosine(schedule, updates)
            late = overrun or idle
            if len(late) >= _LEAST_UPDATES:
                what = (
                    f"The cosine ends at its step {schedule.horizon}, and then rises again"
                    if overrun
                    else "The learning rate has fallen to 0"
                )
                yield Fault(
                    step=late[0].step,
                    ranks=[rank.number],
                    message=f"{what}, but training goes on.",
                    sites=site(schedule.origin, "is too short")
                    + site(schedule.advances[-1])
                    + site(late[0].call),
                    consequence=f"As a result {len(late)} of {counted(len(updates), 'update')} "
                    "came after the schedule's end.",
                    remedy=f"Lay the schedule out for all {len(updates)} updates.",
                )


def _at_zero(updates: list[Update]) -> list[Update]:
    """The last updates, if their rate is 0 and that of an earlier one was not."""
    rates = [
        max(
            (g["lr"] for g in u.hyperparameters if isinstance(g.get("lr"), int | float)),
            default=math.nan,
        )
        for u in updates
    ]
    peak = max(rates, default=0)
    count = len(list(takewhile(lambda rate: rate <= 1e-12 * peak, reversed(rates))))
    return updates[len(updates) - count :] if peak > 0 else []


def _past_the_cosine(schedule: Schedule, updates: list[Update]) -> list[Update]:
    is_cosine = schedule.origin and schedule.origin.details["classes"] == ["CosineAnnealingLR"]
    horizon = schedule.horizon if is_cosine else None
    if not horizon or (schedule.advances[-1].outcome["position"] or 0) <= horizon:
        return []
    end = next(each for each in schedule.advances if (each.outcome["position"] or 0) >= horizon)
    return [update for update in updates if update.call.seq > end.seq]
