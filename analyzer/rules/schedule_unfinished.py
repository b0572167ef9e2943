from collections.abc import Iterator

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..rule import rule
from ..run import Run
from ..schedules import schedules
from ..words import counted, percent


@rule("schedule-unfinished", Category.SCHEDULE, Severity.WARNING, needs=[needs.scheduler])
def check(run: Run) -> Iterator[Fault]:
    """A schedule that is laid out in updates advances only once for each epoch.

    **Why it matters.** The run ends while the rate is still warming up, or before it has decayed.
    Lightning steps schedulers by epoch unless it is told otherwise.

    ```python
    return [optimizer], [OneCycleLR(optimizer, 0.1, total_steps=updates)]
    ```

    **Fix.** Advance it after every update; in Lightning, with `"interval": "step"`.

    **Not reported.** Schedules with no stated length, a length in epochs, and runs that stop early.
    """
    for rank in run.ranks.values():
        for schedule in schedules(rank) if rank.ended_well else ():
            horizon, updates = schedule.horizon, len(schedule.updates)
            reached = schedule.advances[-1].outcome["position"] or 0
            if horizon and abs(updates - horizon) <= 0.1 * horizon and reached <= horizon / 2:
                yield Fault(
                    step=schedule.updates[0].step,
                    ranks=[rank.number],
                    message=f"The schedule is laid out for {horizon} steps and the run made "
                    f"{updates} updates, but it advanced only "
                    f"{counted(len(schedule.advances), 'time')}.",
                    sites=site(schedule.origin, "counts in updates")
                    + site(schedule.advances[0], "advances it"),
                    consequence=f"As a result the run ended {percent(reached / horizon)} of the "
                    "way through its schedule.",
                    remedy='Advance it after every update. In Lightning, give it "interval": '
                    '"step".',
                )
