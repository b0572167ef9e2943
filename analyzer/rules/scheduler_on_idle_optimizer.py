from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.lr_schedules import (
    LrSchedule,
    highest,
    highest_rate,
    lr_schedules,
)
from ranktrace._analyzer.training.update_effects import optimizer_declaration


@rule(
    "scheduler-on-idle-optimizer",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.scheduler, needs.optimizer],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A scheduler advances on an optimizer that makes no updates, while another one does.

    **Why it matters.** The optimizer that trains keeps a constant rate, and the log shows the
    schedule's. The same happens when a load parts a wrapper from the optimizer inside it.

    ```python
    scheduler = CosineAnnealingLR(optimizer, 100)
    optimizer = AdamW(model.parameters())  # made anew
    ```

    **Fix.** Make a new scheduler whenever you make a new optimizer.

    **Not reported.** Wrappers that share the parameter groups, optimizers that have a scheduler
    of their own or take turns with this one, and a pair that is abandoned together.
    """
    for schedule in lr_schedules(rank):
        others = _successors(rank, schedule)
        if ignored := _ignored(schedule, others):
            yield Fault(
                step=others[0].step,
                ranks=[rank.number],
                message=f"The scheduler belongs to {schedule.optimizer}, but the updates are "
                f"made by {_worker(others[0])}, whose rate never changes.",
                sites=site(ignored[0])
                + site(optimizer_declaration(rank, others[0]), "has no scheduler")
                + site(schedule.origin, "holds the other optimizer"),
                remedy="Make a scheduler for the optimizer that makes the updates.",
            )


def _successors(rank: Rank, schedule: LrSchedule) -> list[Update]:
    """The updates of unscheduled optimizers that began after this one's last."""
    updates = [update for update in rank.updates if not update.skipped]
    own = [at for at, update in enumerate(updates) if _worker(update) == schedule.optimizer]
    start = own[-1] + 1 if own else 0
    excused = {_worker(update) for update in updates[:start]}
    excused |= {each.optimizer for each in lr_schedules(rank)} - {schedule.optimizer}
    return [update for update in updates[start:] if not update.optimizers & excused]


def _ignored(schedule: LrSchedule, updates: list[Update]) -> list[Event]:
    """The advances whose rate the next update does not apply, if that stays so."""
    rates = {(_worker(update), repr(highest_rate(update))) for update in updates}
    if not updates or len(rates) > len({worker for worker, _ in rates}):
        return []
    # Wrappers that share their groups apply the schedule's rate.
    rate, first, last = highest_rate(updates[0]), updates[0].call.seq, updates[-1].call.seq
    during = [advance for advance in schedule.advances if first < advance.seq < last]
    ignored = [each for each in during if abs(highest(each.outcome["lr"]) - rate) > 1e-6 * rate]
    return ignored if ignored[-1:] == during[-1:] else []


def _worker(update: Update) -> str:
    return update.inner_steps[0].subject
