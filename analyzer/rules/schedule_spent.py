from collections.abc import Iterator
from itertools import takewhile

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, Site, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, by_segment
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.lr_schedules import (
    LrSchedule,
    highest,
    highest_rate,
    lr_schedules,
)
from ranktrace._analyzer.training.update_effects import optimizer_declaration
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

_LEAST_UPDATES = 2
_LEAST_ROUNDS = 10
_ZERO, _NEGLIGIBLE = 1e-12, 1e-5  # of the peak rate


@rule(
    "schedule-spent",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.optimizer],
    explained_by=["scheduler-too-fast"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Training goes on after the learning-rate schedule has run out.

    **Why it matters.** At a rate of 0 the remaining steps do nothing. Past its end a cosine
    rises again. A rate that is next to 0 for the last quarter of the run counts too, as does one
    that is set by hand or never leaves 0.

    ```python
    total = epochs * (len(dataset) // batch_size)  # the loader also yields a short batch
    ```

    **Fix.** Lay the schedule out for the number of updates that the run makes.

    **Not reported.** A warm-up from 0, 0 after the last update, and schedules that restart. Nor
    is a rate that is set by hand for ten or more rounds of updates and is 0 in just the last,
    as with stable-baselines3's linear schedules.
    """
    faults = [fault for each in lr_schedules(rank) for fault in _of_a_scheduler(rank, each)]
    if not faults:
        faults = [fault for steps in by_segment(rank.steps) for fault in _of_a_segment(rank, steps)]
        del faults[1:]
    yield from faults


def _of_a_scheduler(rank: Rank, schedule: LrSchedule) -> Iterator[Fault]:
    updates = [update for update in schedule.updates if not update.skipped]
    sites = site(schedule.origin, "is too short") + site(schedule.advances[-1])
    if len(late := _past_the_end(schedule, updates)) >= _LEAST_UPDATES:
        what = f"The schedule ends at its step {schedule.horizon}, and then rises again"
        yield _fault(rank, what, late, len(updates), sites)
        return
    late = _last_below(_NEGLIGIBLE, updates)
    if 4 * len(late) < len(updates) or not schedule.counts_own_steps:
        late = _last_below(_ZERO, updates)
    if len(late) >= _LEAST_UPDATES:
        yield _fault(rank, "The learning rate has fallen to 0", late, len(updates), sites)


def _of_a_segment(rank: Rank, steps: list[Step]) -> Iterator[Fault]:
    """One optimizer may be held at 0 on purpose while another trains."""
    updates = [update for step in steps for update in step.updates if not update.skipped]
    late = _last_below(_ZERO, updates)
    if len({update.step for update in late}) >= _LEAST_UPDATES:
        # A schedule is laid out in the updates of one optimizer.
        own = [update for update in updates if update.optimizers == late[0].optimizers]
        late = [update for update in late if update.optimizers == late[0].optimizers]
        if not _is_last_round(late, own):
            yield _fault(rank, "The learning rate has fallen to 0", late, len(own), [])
    elif len(updates) > _LEAST_UPDATES and all(highest_rate(update) == 0 for update in updates):
        yield Fault(
            step=updates[0].step,
            ranks=[rank.number],
            message=f"The learning rate is 0 in all {len(updates)} updates.",
            sites=site(updates[0].call) + site(optimizer_declaration(rank, updates[0])),
            remedy="The scheduler does advance. Look at the base rate and the schedule's lengths."
            if len(rank.of_kind(Kind.SCHEDULER_STEP)) > 1
            else "If a warm-up begins at 0, advance its scheduler after every update.",
        )


def _is_last_round(late: list[Update], updates: list[Update]) -> bool:
    """Whether the rate is 0 for no longer than the rate before it was kept, which was briefly.

    Reinforcement learning sets the rate once for each round of updates, from the share of the
    environment steps that remains. That share is 0 in the last round.
    """
    rates = [highest_rate(update) for update in updates[: len(updates) - len(late)]]
    if not rates or any(highest_rate(update) < 0 for update in late):
        return False
    round_length = len(list(takewhile(lambda rate: rate == rates[-1], reversed(rates))))
    return len(late) <= round_length and _LEAST_ROUNDS * round_length <= len(updates)


def _fault(rank: Rank, what: str, late: list[Update], total: int, sites: list[Site]) -> Fault:
    return Fault(
        step=late[0].step,
        ranks=[rank.number],
        message=f"{what}, but training goes on.",
        sites=sites + site(late[0].call),
        consequence=f"As a result {len(late)} of {counted(total, 'update')} came after the "
        "schedule's end.",
        remedy=f"Lay the schedule out for all {total} updates.",
    )


def _last_below(share: float, updates: list[Update]) -> list[Update]:
    """The last updates whose rate is at most a share of the peak, unless that is 0 too."""
    rates = [highest_rate(update) for update in updates]
    peak = max(rates, default=0)
    count = len(list(takewhile(lambda rate: rate <= share * peak, reversed(rates))))
    return updates[len(updates) - count :] if peak > 0 else []


def _past_the_end(schedule: LrSchedule, updates: list[Update]) -> list[Update]:
    """Those after a low at the schedule's stated end, from which the rate rises again."""
    positions = [advance.outcome["position"] for advance in schedule.advances]
    if not schedule.horizon or schedule.horizon not in positions:
        return []
    end = positions.index(schedule.horizon)
    rates = [highest(advance.outcome["lr"]) for advance in schedule.advances]
    late = [update for update in updates if update.call.seq > schedule.advances[end].seq]
    early = updates[: len(updates) - len(late)]
    has_fallen = any(highest_rate(update) > rates[end] for update in early[-1:])
    return late if has_fallen and any(rate > rates[end] for rate in rates[end : end + 2]) else []
