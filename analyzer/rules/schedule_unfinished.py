from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rank_by_rank, rule
from ..schedules import Schedule, schedules
from ..words import counted, percent


@rule("schedule-unfinished", Category.SCHEDULE, Severity.WARNING, needs=[needs.scheduler])
@rank_by_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A schedule laid out in batches advances only once an epoch, or once an update.

    **Why it matters.** The run ends while the rate is still warming up, or before it has decayed.
    Lightning steps schedulers by epoch unless it is told otherwise.

    ```python
    return [optimizer], [OneCycleLR(optimizer, 0.1, total_steps=updates)]
    ```

    **Fix.** Advance it after every update; in Lightning, with `"interval": "step"`. Count its
    length in updates, and not in micro-batches.

    **Not reported.** Schedules with no stated length, a length in epochs, and runs that stop early.
    """
    for schedule in schedules(rank) if rank.ended_well else ():
        horizon, updates = schedule.horizon, len(schedule.updates)
        reached = schedule.advances[-1].outcome["position"] or 0
        if not horizon or not updates or reached > horizon / 2:
            continue
        if abs(updates - horizon) <= 0.1 * horizon:
            made = counted(updates, "update")
            remedy = 'Advance it after every update. In Lightning, give it "interval": "step".'
        elif _counts_micro_batches(rank, schedule):
            made = f"{horizon} backward passes"
            remedy = "Divide its length by the number of micro-batches in an update."
        else:
            continue
        yield Fault(
            step=schedule.updates[0].step,
            ranks=[rank.number],
            message=f"The schedule is laid out for {horizon} steps and the run made {made}, "
            f"but it advanced only {counted(len(schedule.advances), 'time')}.",
            sites=site(schedule.origin, "sets its length")
            + site(schedule.advances[0], "advances it"),
            consequence=f"As a result the run ended {percent(reached / horizon)} of the way "
            "through its schedule.",
            remedy=remedy,
        )


def _counts_micro_batches(rank: Rank, schedule: Schedule) -> bool:
    """A run that stops exactly halfway, and saves its state, is to be resumed."""
    updates = len(schedule.updates)
    return (
        len(rank.of_kind(Kind.BACKWARD)) == schedule.horizon
        and len(schedule.advances) == updates == len(rank.updates)
        and not (2 * updates == schedule.horizon and rank.of_kind(Kind.SAVE_FILE))
    )
