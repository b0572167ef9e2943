"""Finds a loop that calls `scheduler.step()` before `optimizer.step()`."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules


@rule(
    "scheduler-before-optimizer",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.scheduler],
    explained_by=["scheduler-too-fast"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A scheduler advances before its optimizer's first update.

    **Why it matters.** The first value of the schedule is never used, and every later one comes a
    step or an epoch early.

    ```python
    scheduler.step()
    optimizer.step()
    ```

    **Fix.** Call `scheduler.step()` after `optimizer.step()`.

    **Not reported.** A first update that the loss scaler skips, an optimizer that joins late,
    and a scheduler that is restored or fast-forwarded.
    """
    for schedule in lr_schedules(rank):
        if not schedule.updates or not schedule.counts_own_steps:
            continue
        first_update = schedule.updates[0]
        early_calls = schedule.calls_before(first_update.call.seq)
        # Several calls in a row catch up with a checkpoint.
        if len(early_calls) != 1 or early_calls[0].step != first_update.step:
            continue
        if _stays_ahead(schedule) and not _is_resumed(rank, schedule):
            yield Fault(
                step=first_update.step,
                ranks=[rank.number],
                message="The scheduler advances before the first update, so the first value "
                "of its schedule is skipped.",
                sites=site(early_calls[0]) + site(first_update.call, "the first update"),
                remedy="Call scheduler.step() after optimizer.step().",
            )


def _stays_ahead(schedule: LrSchedule) -> bool:
    """Return whether the last advance comes from the first one's line, before the last update."""
    first = schedule.advances[0]
    last = schedule.advances[-1]
    return first.stack[:1] == last.stack[:1] and last.seq < schedule.updates[-1].call.seq


def _is_resumed(rank: Rank, schedule: LrSchedule) -> bool:
    start = schedule.updates[0].call.seq
    return bool(
        schedule.initial_position
        or state_loads(rank, "scheduler", before=start)
        or state_loads(rank, "optimizer", before=start)
    )
