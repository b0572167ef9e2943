"""Finds a schedule that stops short, and whose length is the run's number of updates or batches.

Stopping short is no fault in itself, since runs stop early. The fault shows in the length: the
schedule would have ended with the run, had it advanced for each update or for each micro-batch.
"""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.checkpoints import saves_optimizer_after, state_loads
from ranktrace._analyzer.training.lr_decay import DecayEnd, end_of_decay
from ranktrace._analyzer.training.lr_schedules import (
    LrSchedule,
    count_micro_batches,
    framework_call_of,
    lr_schedules,
)
from ranktrace._analyzer.training.optimizers import highest_rate, optimizer_declaration
from ranktrace._analyzer.words import counted, percent
from ranktrace._tracer.format.vocabulary import Kind

# Below this share of its peak a rate has decayed, wherever its curve would go next.
_DECAYED_SHARE = 0.2
# Above this share of its peak a rate has hardly begun to decay.
_HARDLY_DECAYED_SHARE = 0.5
# Counted in the wrong unit, a schedule gets at most halfway. This leaves room for rounding.
_MAX_PROGRESS = 0.6
# A rate function may hold any number, such as the epoch of a later drop. One within this range of
# the number of updates is taken for the length only if it is exactly that number.
_NEAR_MISS_LOW = 0.8
_NEAR_MISS_HIGH = 1.2
# How far, as a share of its length, a schedule may be from the number of updates.
_UPDATES_TOLERANCE = 0.1
# The same for micro-batches. A loader is padded to divide among processes, and its length may
# have been taken before that, so several processes get more room.
_BATCHES_TOLERANCE = 0.02
_PADDED_BATCHES_TOLERANCE = 0.1
# A scheduler that advanced for this share of the updates is meant to advance for each.
_NEARLY_EVERY_UPDATE = 0.9

_ADVANCE_MORE = 'Advance it after every update. In Lightning, give it "interval": "step".'
_SHORTEN = "its length by the number of micro-batches in an update."


class _ScheduleProgress(NamedTuple):
    """How far a schedule came in a run."""

    updates: list[Update]
    end: DecayEnd
    position: float
    pace: int  # advances for each of the program's calls: Accelerate makes one for each process
    sites: list[Site]


def _needs_a_schedule_and_its_end(run: Run) -> str | None:
    ranks = [rank for rank in run.ranks.values() if rank.ended_well]
    if not ranks:
        return "the run has not ended normally"
    return None if any(map(_has_schedule, ranks)) else "the learning rate never changes"


@rank_summary
def _has_schedule(rank: Rank) -> bool:
    first_rates: dict[frozenset[str], float] = {}  # by optimizer
    for update in rank.updates:
        rate = highest_rate(update)
        if not math.isnan(rate) and first_rates.setdefault(update.optimizers, rate) != rate:
            return True
    return bool(rank.of_kind(Kind.SCHEDULER_STEP))


@rule(
    "schedule-unfinished",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[_needs_a_schedule_and_its_end],
    also_reads=[Probe.DATA],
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
            if fault := _of_a_scheduler(rank, schedule):
                yield fault
    unscheduled: dict[frozenset[str], list[Update]] = {}  # by optimizer
    for update in rank.updates:
        if update.optimizers.isdisjoint(scheduled) and not update.skipped:
            unscheduled.setdefault(update.optimizers, []).append(update)
    for updates in unscheduled.values():
        if fault := _of_applied_rates(rank, updates):
            yield fault


def _of_a_scheduler(rank: Rank, schedule: LrSchedule) -> Fault | None:
    sites = site(schedule.origin, "sets its length") + site(schedule.advances[0], "advances it")
    call = framework_call_of(schedule.advances[0])
    pace = len(list(call.descendants(Kind.SCHEDULER_STEP))) if call else 1
    for end in _possible_ends(schedule):
        if fault := _judge(
            rank, _ScheduleProgress(schedule.updates, end, schedule.position, pace, sites)
        ):
            return fault
    return None


def _possible_ends(schedule: LrSchedule) -> list[DecayEnd]:
    """Return the stated end, or else the one that the rates show, or the function's numbers."""
    if schedule.horizon:
        return [DecayEnd.at(schedule.horizon)]
    rates = schedule.rates
    if end := schedule.end:
        is_unfinished = _is_still_high(rates) and not _ends_at_a_high_floor(schedule, end)
        return [end] if is_unfinished else []
    if min(rates) < max(rates) and rates[-1] >= _HARDLY_DECAYED_SHARE * max(rates):
        count = len(schedule.updates)
        return [DecayEnd.at(n) for n in schedule.numbers if not _is_near_miss(n, count)]
    return []


def _is_still_high(rates: list[float]) -> bool:
    return rates[-1] > _DECAYED_SHARE * max(rates)


def _is_near_miss(number: int, updates: int) -> bool:
    return number != updates and _NEAR_MISS_LOW * updates < number < _NEAR_MISS_HIGH * updates


def _ends_at_a_high_floor(schedule: LrSchedule, end: DecayEnd) -> bool:
    """Return whether the rate function holds this very position, and no number near `end`."""
    return schedule.position in schedule.numbers and max(schedule.numbers) < end.earliest - 1


def _of_applied_rates(rank: Rank, updates: list[Update]) -> Fault | None:
    """Judge an optimizer whose rate no scheduler of torch's sets."""
    rates = [highest_rate(update) for update in updates]
    plateau_lengths = {len(list(plateau)) for _, plateau in groupby(rates)}
    if len(plateau_lengths) == 1:  # the rate changes once an epoch
        rates = rates[:: plateau_lengths.pop()]
    if not _is_still_high(rates):
        return None
    end = end_of_decay(rates)
    if end is None:
        return None
    declaration = optimizer_declaration(rank, updates[0])
    sites = site(updates[-1].call, "the last update") + site(declaration)
    return _judge(rank, _ScheduleProgress(updates, end, position=len(rates), pace=1, sites=sites))


def _judge(rank: Rank, progress: _ScheduleProgress) -> Fault | None:
    updates, end, position, pace, _ = progress
    if position > _MAX_PROGRESS * end.latest:
        return None
    if end.is_near(pace * len(updates), _UPDATES_TOLERANCE * end.latest):
        return _fault(rank, progress, len(updates), counted(len(updates), "update"), _ADVANCE_MORE)

    batches = count_micro_batches(rank, updates)
    if not _is_laid_out_in_micro_batches(progress, batches):
        return None
    if state_loads(rank, "scheduler", after=updates[-1].call.seq):
        return None
    made = f"{batches} backward passes"
    # With two micro-batches for each update, the run may as well have stopped halfway on purpose.
    if round(batches / len(updates)) == 2 and saves_optimizer_after(rank, updates[-1].call):
        remedy = f"Unless this run is to be resumed, divide {_SHORTEN}"
        return _fault(rank, progress, batches, made, remedy, Severity.INFO)
    return _fault(rank, progress, batches, made, f"Divide {_SHORTEN}")


def _is_laid_out_in_micro_batches(progress: _ScheduleProgress, batches: int) -> bool:
    """Return whether a schedule advances with the updates, and is as long as the micro-batches."""
    updates, end, position, pace, _ = progress
    tolerance = _PADDED_BATCHES_TOLERANCE if pace > 1 else _BATCHES_TOLERANCE
    fits_batches = end.is_near(pace * batches, 1 + tolerance * end.latest)
    return fits_batches and position >= _NEARLY_EVERY_UPDATE * pace * len(updates)


def _fault(
    rank: Rank,
    progress: _ScheduleProgress,
    count: int,
    made: str,
    remedy: str,
    severity: Severity | None = None,
) -> Fault:
    """Describe a schedule that is laid out for `count` updates or batches, which `made` words."""
    updates, end, position, pace, sites = progress
    length = round(min(max(pace * count, end.earliest), end.latest))
    if pace > 1:
        made += f" on each of {pace} processes"
    return Fault(
        step=updates[0].step,
        ranks=[rank.number],
        message=f"The schedule is laid out for {length} steps and the run made {made}, "
        f"but it advanced only {counted(round(position), 'time')}.",
        sites=sites,
        consequence=f"As a result the run ended {percent(position / length)} of the way "
        "through its schedule.",
        remedy=remedy,
        severity=severity,
    )
