from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules


@rule(
    "resume-without-scheduler-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs.scheduler],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An optimizer's state is restored, and its scheduler starts again from 0.

    **Why it matters.** The warm-up runs a second time, and the decay ends late or never.

    ```python
    optimizer.load_state_dict(checkpoint["optimizer"])  # and not checkpoint["scheduler"]
    ```

    **Fix.** Save the scheduler's `state_dict()` too, and load it.

    **Not reported.** A scheduler that is loaded, fast-forwarded or told its position, one
    whose position does not matter, such as a constant or exponential one, and one that is laid
    out differently from the run's earlier one.
    """
    for schedule in lr_schedules(rank):
        origin, first = schedule.origin, schedule.advances[0]
        optimizers = schedule.updates[0].optimizers if schedule.updates else frozenset()
        restored = [
            each
            for each in state_loads(rank, "optimizer", before=first.seq)
            if each.subject in optimizers and each.details["updates"] != 0
        ]
        if not restored:
            continue
        update = next((u for u in schedule.updates if u.call.seq > restored[-1].seq), None)
        if (
            update
            and _starts_from_zero(rank, schedule, update.call.seq)
            and _repeats(rank, schedule)
        ):
            count = restored[-1].details["updates"]
            yield Fault(
                step=update.step,
                ranks=[rank.number],
                message="The optimizer is "
                f"restored{f' after {count} updates' if count else ''}, but its scheduler "
                "starts again from 0.",
                sites=site(restored[-1]) + site(origin, "is not restored") + site(first),
                remedy="Save the scheduler's state_dict() too, and load it.",
            )


def _starts_from_zero(rank: Rank, schedule: LrSchedule, first_update: int) -> bool:
    return (
        schedule.origin is not None
        and schedule.origin.details["position"] == 0
        and schedule.counts_own_steps
        and not schedule.calls_before(first_update)
        and all(each.subject != schedule.label for each in state_loads(rank, "scheduler"))
    )


def _repeats(rank: Rank, schedule: LrSchedule) -> bool:
    """Whether starting from 0 makes it go through rates that were meant for the beginning."""
    classes, rates = _classes(schedule), [each.outcome["lr"] for each in schedule.advances]
    is_flat = len(rates) > 1 and all(each == rates[0] for each in rates)
    if is_flat or set(classes) <= {"ExponentialLR", "ConstantLR"}:
        return False
    earlier = [s for s in lr_schedules(rank) if s.advances[0].seq < schedule.advances[0].seq]
    # A LambdaLR that adds the restored step to its own opens with another rate.
    return not earlier or any(
        _classes(each) == classes
        and (classes != ["LambdaLR"] or each.horizon or each.advances[0].outcome["lr"] == rates[0])
        for each in earlier
    )


def _classes(schedule: LrSchedule) -> list[str]:
    return list(schedule.origin.details["classes"]) if schedule.origin else []
