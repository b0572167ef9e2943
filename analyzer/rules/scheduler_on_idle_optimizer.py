from collections.abc import Iterator

from .. import needs
from ..effects import declaration_of
from ..finding import Category, Fault, Severity, site
from ..rule import rule
from ..run import Run
from ..schedules import schedules
from ..updates import Update


@rule(
    "scheduler-on-idle-optimizer",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.scheduler, needs.optimizer],
)
def check(run: Run) -> Iterator[Fault]:
    """A scheduler advances on an optimizer that makes no updates, while another one does.

    **Why it matters.** The optimizer that trains keeps a constant rate, and the log shows the
    schedule's.

    ```python
    scheduler = CosineAnnealingLR(optimizer, 100)
    optimizer = AdamW(model.parameters())  # made anew
    ```

    **Fix.** Make a new scheduler whenever you make a new optimizer.

    **Not reported.** Wrappers that share the parameter groups, optimizers that have a scheduler
    of their own, and a pair that is abandoned together.
    """
    for rank in run.ranks.values():
        scheduled = {update.call for schedule in schedules(rank) for update in schedule.updates}
        for schedule in schedules(rank):
            since = schedule.updates[-1].call.seq if schedule.updates else -1
            others = [
                u
                for u in rank.updates
                if u.call.seq > since and u.call not in scheduled and not u.skipped
            ]
            idle = [each for each in schedule.advances if others and each.seq > others[0].call.seq]
            followed = [
                (each, u)
                for each in idle[:20]
                if (u := next((u for u in others if u.call.seq > each.seq), None))
            ]
            applied = {repr(_rates(update)) for _, update in followed}
            ignored = [each for each, update in followed if each.outcome["lr"] != _rates(update)]
            if (
                len(followed) >= 2
                and ignored
                and len(applied) == 1
                and followed[-1][0] is ignored[-1]
            ):
                yield Fault(
                    step=others[0].step,
                    ranks=[rank.number],
                    message=f"The scheduler belongs to {idle[0].details['optimizer']}, but the "
                    f"updates are made by {others[0].real_steps[0].subject}, whose rate never "
                    "changes.",
                    sites=site(idle[0])
                    + site(declaration_of(rank, others[0]), "has no scheduler")
                    + site(schedule.origin, "holds the other optimizer"),
                    remedy="Make a scheduler for the optimizer that makes the updates.",
                )


def _rates(update: Update) -> list[object]:
    return [group.get("lr") for group in update.hyperparameters]
