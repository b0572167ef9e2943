"""Finds a scheduler whose rates no update applies, since another optimizer has taken over."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules, rate_after
from ranktrace._analyzer.training.optimizers import highest_rate, optimizer_declaration

# Rates that differ by less than this share are the same but for rounding.
_SAME_RATE_TOLERANCE = 1e-6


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
        updates = _updates_of_successors(rank, schedule)
        if not updates or not _have_constant_rates(updates):
            continue
        if ignored := _ignored_advances(schedule, updates):
            yield Fault(
                step=updates[0].step,
                ranks=[rank.number],
                message=f"The scheduler belongs to {schedule.optimizer}, but the updates are "
                f"made by {_inner_optimizer(updates[0])}, whose rate never changes.",
                sites=site(ignored[0])
                + site(optimizer_declaration(rank, updates[0]), "has no scheduler")
                + site(schedule.origin, "holds the other optimizer"),
                remedy="Make a scheduler for the optimizer that makes the updates.",
            )


def _updates_of_successors(rank: Rank, schedule: LrSchedule) -> list[Update]:
    """Return the updates of the unscheduled optimizers that began after this one's last update."""
    updates = [update for update in rank.updates if not update.skipped]
    start = 0
    for index, update in enumerate(updates):
        if _inner_optimizer(update) == schedule.optimizer:
            start = index + 1
    began_earlier = {_inner_optimizer(update) for update in updates[:start]}
    scheduled = {other.optimizer for other in lr_schedules(rank)} - {schedule.optimizer}
    excused = began_earlier | scheduled
    return [update for update in updates[start:] if update.optimizers.isdisjoint(excused)]


def _have_constant_rates(updates: list[Update]) -> bool:
    """Return whether each optimizer applies one rate in all of its updates."""
    first_rates: dict[str, str] = {}
    for update in updates:
        rate = repr(highest_rate(update))  # as text, so that NaN equals NaN
        if first_rates.setdefault(_inner_optimizer(update), rate) != rate:
            return False
    return True


def _ignored_advances(schedule: LrSchedule, updates: list[Update]) -> list[Event]:
    """Return the advances among some updates whose rate is not applied, if the last is one.

    A wrapper that shares its parameter groups does apply the schedule's rate.
    """
    applied = highest_rate(updates[0])
    advances = between(schedule.advances, updates[0].call.seq, updates[-1].call.seq)
    tolerance = _SAME_RATE_TOLERANCE * applied
    ignored = [advance for advance in advances if abs(rate_after(advance) - applied) > tolerance]
    return ignored if ignored and ignored[-1] is advances[-1] else []


def _inner_optimizer(update: Update) -> str:
    return update.inner_steps[0].subject
