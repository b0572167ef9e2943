import math
from collections.abc import Iterator
from itertools import groupby

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, Site, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.lr_decay import DecayEnd, end_of_decay
from ranktrace._analyzer.training.lr_schedules import (
    LrSchedule,
    batches_of,
    highest_rate,
    lr_schedules,
)
from ranktrace._analyzer.training.update_effects import optimizer_declaration
from ranktrace._analyzer.words import counted, percent
from ranktrace._tracer.format.vocabulary import Kind

# Below this share of its peak a rate has decayed, wherever its curve would go next.
_DECAYED = 0.2


def _a_schedule_and_its_end(run: Run) -> str | None:
    ranks = [rank for rank in run.ranks.values() if rank.ended_well]
    if not ranks:
        return "the run has not ended normally"
    return None if any(map(_has_schedule, ranks)) else "the learning rate never changes"


@rank_summary
def _has_schedule(rank: Rank) -> bool:
    first: dict[frozenset[str], float] = {}
    for update in rank.updates:
        rate = highest_rate(update)
        if not math.isnan(rate) and first.setdefault(update.optimizers, rate) != rate:
            return True
    return bool(rank.of_kind(Kind.SCHEDULER_STEP))


@rule(
    "schedule-unfinished",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[_a_schedule_and_its_end],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A schedule laid out in batches advances only once an epoch, or once an update.

    **Why it matters.** The run ends while the rate is still warming up, or before it has decayed.
    Lightning steps schedulers by epoch unless it is told otherwise.

    ```python
    return [optimizer], [OneCycleLR(optimizer, 0.1, total_steps=updates)]
    ```

    The length is the one that the scheduler states, a number that its function holds, or the point
    at which a cosine, a line or a power through the rates would end. So it may be a closure, come
    from timm or DeepSpeed, or be set by hand.

    **Fix.** Advance it after every update; in Lightning, with `"interval": "step"`. Count its
    length in updates, and not in micro-batches.

    **Not reported.** Schedules with no end, a length in epochs, and runs that stop early. A run
    that stops halfway and saves its optimizer may be resumed, which is `info`.
    """
    if not rank.ended_well:
        return
    scheduled: set[str] = set()
    for schedule in lr_schedules(rank):
        if schedule.updates and (schedule.counts_own_steps or schedule.horizon):
            scheduled.add(schedule.optimizer)
            yield from _of_a_scheduler(rank, schedule)
    others: dict[frozenset[str], list[Update]] = {}
    for update in rank.updates:
        if update.optimizers.isdisjoint(scheduled) and not update.skipped:
            others.setdefault(update.optimizers, []).append(update)
    for updates in others.values():
        yield from _of_applied_rates(rank, updates)


def _of_a_scheduler(rank: Rank, schedule: LrSchedule) -> Iterator[Fault]:
    sites = site(schedule.origin, "sets its length") + site(schedule.advances[0], "advances it")
    # Accelerate advances it once for each process.
    call = schedule.advances[0].inside(Kind.FRAMEWORK_SCHEDULER_STEP)
    pace = len(list(call.descendants(Kind.SCHEDULER_STEP))) if call else 1
    for end in _possible_ends(schedule):
        if fault := _fault(rank, schedule.updates, end, schedule.position, pace, sites):
            yield fault
            return


def _possible_ends(schedule: LrSchedule) -> Iterator[DecayEnd]:
    if schedule.horizon:
        yield DecayEnd(schedule.horizon, schedule.horizon)
        return
    rates, end = schedule.rates, schedule.end
    if not end and min(rates) < max(rates) <= 2 * rates[-1]:
        # It has hardly begun to decay, so only its function can tell. That may hold any number,
        # such as the epoch of a later drop, so the number must fit closely.
        count = len(schedule.updates)
        for number in schedule.numbers:
            if number == count or not 0.8 * count < number < 1.2 * count:
                yield DecayEnd(number, number)
    elif end and rates[-1] > _DECAYED * max(rates) and not _ends_at_a_high_floor(schedule, end):
        yield end


def _ends_at_a_high_floor(schedule: LrSchedule, end: DecayEnd) -> bool:
    """Its function holds this very position, and none near the end that its rates suggest."""
    return schedule.position in schedule.numbers and max(schedule.numbers) < end.earliest - 1


def _of_applied_rates(rank: Rank, updates: list[Update]) -> Iterator[Fault]:
    """For rates that no scheduler of torch's sets."""
    rates = [highest_rate(update) for update in updates]
    stairs = [len(list(stair)) for _, stair in groupby(rates)]
    if len(set(stairs)) == 1:  # it changes once an epoch
        rates = rates[:: stairs[0]]
    if rates[-1] > _DECAYED * max(rates) and (end := end_of_decay(rates)):
        sites = site(updates[-1].call, "the last update") + site(
            optimizer_declaration(rank, updates[0])
        )
        if fault := _fault(rank, updates, end, len(rates), 1, sites):
            yield fault


def _fault(
    rank: Rank, updates: list[Update], end: DecayEnd, position: float, pace: int, sites: list[Site]
) -> Fault | None:
    """If the schedule would have ended with the run, had it advanced for each update or batch."""
    if position > 0.6 * end.latest:
        return None
    count, batches = len(updates), batches_of(rank, updates)
    # A loader is padded to divide among processes, and its length may have been taken before that.
    rounding = 1 + (0.1 if pace > 1 else 0.02) * end.latest
    severity = None
    if end.is_near(pace * count, 0.1 * end.latest):
        length, made = pace * count, counted(count, "update")
        remedy = 'Advance it after every update. In Lightning, give it "interval": "step".'
    elif end.is_near(pace * batches, rounding) and position >= 0.9 * pace * count:
        length, made = pace * batches, f"{batches} backward passes"
        remedy = "Divide its length by the number of micro-batches in an update."
        if state_loads(rank, "scheduler", after=updates[-1].call.seq):
            return None
        if round(batches / count) == 2 and _saves_for_a_resume(rank, updates[-1]):
            severity = Severity.INFO
            remedy = f"Unless this run is to be resumed, {remedy[0].lower()}{remedy[1:]}"
    else:
        return None
    length = round(min(max(length, end.earliest), end.latest))
    each = f" on each of {pace} processes" if pace > 1 else ""
    return Fault(
        step=updates[0].step,
        ranks=[rank.number],
        message=f"The schedule is laid out for {length} steps and the run made {made}{each}, "
        f"but it advanced only {counted(round(position), 'time')}.",
        sites=sites,
        consequence=f"As a result the run ended {percent(position / length)} of the way "
        "through its schedule.",
        remedy=remedy,
        severity=severity,
    )


def _saves_for_a_resume(rank: Rank, last: Update) -> bool:
    """Weights alone are a result, and no checkpoint to go on from."""
    saves = between(rank.of_kind(Kind.SAVE_FILE), last.call.seq)
    return any(save.details.get("optimizer_state") or save.details.get("rates") for save in saves)
