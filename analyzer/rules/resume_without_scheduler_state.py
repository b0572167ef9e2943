from collections.abc import Iterator

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..restores import loads
from ..rule import rule
from ..run import Run
from ..schedules import schedules


@rule(
    "resume-without-scheduler-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs.scheduler],
)
def check(run: Run) -> Iterator[Fault]:
    """An optimizer's state is restored, and its scheduler starts again from 0.

    **Why it matters.** The warm-up runs a second time, and the decay ends late or never.

    ```python
    optimizer.load_state_dict(checkpoint["optimizer"])  # and not checkpoint["scheduler"]
    ```

    **Fix.** Save the scheduler's `state_dict()` too, and load it.

    **Not reported.** A scheduler that is loaded, fast-forwarded or told its position, and one
    whose position does not matter, such as a constant or exponential one.
    """
    for rank in run.ranks.values():
        for schedule in schedules(rank):
            origin, first = schedule.origin, schedule.advances[0]
            restored = [
                e for e in loads(rank, "optimizer", before=first.seq) if e.details["updates"] != 0
            ]
            restored = [
                e for e in restored if any(e.subject in u.optimizers for u in schedule.updates[:1])
            ]
            if (
                not origin
                or not restored
                or origin.details["position"]
                or not schedule.is_self_paced
            ):
                continue
            update = next((u for u in schedule.updates if u.call.seq > restored[-1].seq), None)
            was_loaded = any(each.subject == schedule.label for each in loads(rank, "scheduler"))
            is_memoryless = set(origin.details["classes"]) <= {"ExponentialLR", "ConstantLR"}
            is_flat = (
                len({repr(each.outcome["lr"]) for each in schedule.advances}) == 1
                and len(schedule.advances) > 1
            )
            if update and not (
                was_loaded or is_memoryless or is_flat or schedule.calls_before(update.call.seq)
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
