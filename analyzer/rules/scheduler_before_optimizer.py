from collections.abc import Iterator

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..restores import loads
from ..rule import rule
from ..run import Run
from ..schedules import schedules


@rule(
    "scheduler-before-optimizer",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.scheduler],
    explained_by=["scheduler-too-fast"],
)
def check(run: Run) -> Iterator[Fault]:
    """A scheduler advances before its optimizer's first update.

    **Why it matters.** The first value of the schedule is never used, and every later one comes a
    step or an epoch early.

    ```python
    scheduler.step()
    optimizer.step()
    ```

    **Fix.** Call `scheduler.step()` after `optimizer.step()`.

    **Not reported.** A first update that the loss scaler skips, and a scheduler that is restored
    or fast-forwarded.
    """
    for rank in run.ranks.values():
        for schedule in schedules(rank):
            if not schedule.updates or not schedule.is_self_paced:
                continue
            update = schedule.updates[0].call
            early = schedule.calls_before(update.seq)
            is_resumed = loads(rank, "scheduler", before=update.seq) or loads(
                rank, "optimizer", before=update.seq
            )
            is_fresh = schedule.origin is None or not schedule.origin.details["position"]
            # Several calls in a row catch up with a checkpoint.
            if len(early) == 1 and early[0].step == update.step and is_fresh and not is_resumed:
                yield Fault(
                    step=update.step,
                    ranks=[rank.number],
                    message="The scheduler advances before the first update, so the first value "
                    "of its schedule is skipped.",
                    sites=site(early[0]) + site(update, "the first update"),
                    remedy="Call scheduler.step() after optimizer.step().",
                )
