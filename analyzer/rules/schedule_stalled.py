"""Finds a scheduler that is never advanced, that does not move on, or whose rate is not applied."""

import math
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.epochs import finished_epochs, has_reused_its_samples
from ranktrace._analyzer.training.lr_schedules import (
    AttachedScheduler,
    LrSchedule,
    attached_scheduler,
    lr_schedules,
    rate_after,
)
from ranktrace._analyzer.training.optimizers import (
    highest_number,
    highest_rate,
    optimizer_declaration,
)
from ranktrace._analyzer.words import counted, percent
from ranktrace._tracer.format.vocabulary import Kind

# Fewer updates, advances or schedulers than this show no habit.
_MIN_REPEATS = 3
# Where no epoch is seen to end, a finished run must be this long to be more than a trial.
_MIN_UPDATES_WITHOUT_EPOCHS = 20
# How far, as a share of its length, a schedule for each update may be from the number of updates.
_LENGTH_TOLERANCE = 0.1
# Rates that differ by less than this share are the same but for rounding.
_SAME_RATE_TOLERANCE = 1e-6
# Programs call these when they want the rate to drop, which may be after thousands of updates.
_ADVANCED_ON_DEMAND = ("ExponentialLR", "MultiplicativeLR", "ReduceLROnPlateau", "StepLR")
# This one takes over late in a run, by design.
_STARTS_LATE = "SWALR"


def _needs_a_scheduler_and_an_epoch(run: Run) -> str | None:
    ranks = run.ranks.values()
    if any(rank.of_kind(Kind.SCHEDULER_STEP) for rank in ranks):
        return None
    if not any(rank.of_kind(Kind.SCHEDULER_ATTACHED) for rank in ranks):
        return "no torch scheduler was seen"
    if not any(_has_finished_an_epoch(rank) for rank in ranks):
        return "the scheduler has not advanced, and no epoch has ended"
    return None


@rank_summary
def _has_finished_an_epoch(rank: Rank) -> bool:
    return bool(rank.updates and finished_epochs(rank, list(rank.updates)))


@rule(
    "schedule-stalled",
    Category.SCHEDULE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[_needs_a_scheduler_and_an_epoch],
    explained_by=["scheduler-on-idle-optimizer", "schedule-spent"],
    also_reads=[Probe.DATA, Probe.MODULES],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An optimizer has a schedule, and the schedule does not advance.

    **Why it matters.** The whole run uses the first rate, which for a warm-up is far too low. The
    scheduler is never stepped, is made anew each time, is given a loss or a constant in place of
    its position, or sets rates that something else overwrites.

    ```python
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=updates)  # and no scheduler.step()
    ```

    **Fix.** Make the scheduler once, and call `scheduler.step()` after each update or epoch. Only
    `ReduceLROnPlateau` takes a metric.

    **Not reported.** Constant schedules, rates that the program changes by hand, and a run shorter
    than an epoch, unless the schedule is as long as that run. It is `info` where the scheduler may
    yet start: in a run that has not ended, and in one without visible epochs that never reuses its
    samples or whose scheduler lowers the rate at every call.
    """
    by_optimizer: dict[frozenset[str], list[Update]] = {}
    for update in rank.updates:
        if not update.skipped:
            by_optimizer.setdefault(update.optimizers, []).append(update)
    for optimizers, updates in by_optimizer.items():
        if len(updates) >= _MIN_REPEATS:
            schedules = [each for each in lr_schedules(rank) if each.optimizer in optimizers]
            if fault := _of_optimizer(rank, updates, schedules):
                yield fault
                return


def _of_optimizer(rank: Rank, updates: list[Update], schedules: list[LrSchedule]) -> Fault | None:
    # A scheduler that is resumed advances as it is made, before any update.
    running = [each for each in schedules if each.advances[-1].seq > updates[0].call.seq]
    for schedule in running:
        if fault := _given_a_metric(rank, schedule):
            return fault
    if fault := _made_anew(rank, updates, running):
        return fault
    if not _has_constant_rates(updates):
        return None
    if not running:
        return _never_advanced(rank, updates)
    return _given_a_constant(rank, updates, running[0]) or _overwritten(rank, updates, running[0])


def _has_constant_rates(updates: list[Update]) -> bool:
    """Return whether every group has one rate in all updates. A tensor's rate is not known."""
    first = [group.get("lr") for group in updates[0].hyperparameters]
    if not all(isinstance(rate, int | float) for rate in first):
        return False
    return all([group.get("lr") for group in each.hyperparameters] == first for each in updates)


def _never_advanced(rank: Rank, updates: list[Update]) -> Fault | None:
    attached = attached_scheduler(rank, updates[0])
    rate = highest_rate(updates[0])
    share_of_peak = _share_of_peak(updates[0])
    if attached is None:
        # The schedulers of timm and others are not torch's, but note the peak rate in the same way.
        is_foreign = share_of_peak < 1 and not rank.of_kind(Kind.SCHEDULER_STEP)
        if not is_foreign or state_loads(rank, "optimizer"):
            return None
    elif attached.details["constant"] or attached.details["class"] == _STARTS_LATE:
        return None
    severity = _severity_of_no_advance(rank, updates, attached, is_warming_up=share_of_peak < 1)
    if severity is None or rate == 0:  # `schedule-spent` reports a rate of 0
        return None
    consequence = f"As a result all {counted(len(updates), 'update')} used the rate {rate:g}"
    if share_of_peak < 1:
        consequence += f", which is {percent(share_of_peak)} of the peak"
    name = attached.details["class"] if attached else "The schedule"
    return Fault(
        step=updates[0].step,
        ranks=[rank.number],
        message=f"{name} is never advanced.",
        sites=site(attached, "is never stepped")
        + site(updates[0].call)
        + site(optimizer_declaration(rank, updates[0])),
        consequence=f"{consequence}.",
        remedy="Call scheduler.step() after each update or epoch, whichever it is laid out in.",
        severity=severity,
    )


def _share_of_peak(update: Update) -> float:
    """Return an update's rate over the one that its schedule starts from or warms up to, or 1."""
    groups = update.hyperparameters
    peak = highest_number(group.get("max_lr", group.get("initial_lr")) for group in groups)
    if not peak > 0 or _is_same_rate(highest_rate(update), peak):
        return 1.0
    return highest_rate(update) / peak


def _severity_of_no_advance(
    rank: Rank, updates: list[Update], attached: AttachedScheduler | None, *, is_warming_up: bool
) -> Severity | None:
    """Say how sure it is that a scheduler should have advanced by now. None if it need not have."""
    epochs = finished_epochs(rank, updates)
    if not rank.ended_well:
        if is_warming_up and epochs is not None and epochs > 1:
            return Severity.WARNING
        return Severity.INFO if is_warming_up or epochs else None
    if epochs:
        return Severity.WARNING
    if len(updates) < _MIN_UPDATES_WITHOUT_EPOCHS:
        return Severity.INFO if is_warming_up else None
    if attached and _is_as_long_as(attached, len(updates)):
        return Severity.WARNING
    if epochs == 0:
        return Severity.INFO if is_warming_up else None
    if not has_reused_its_samples(rank, updates):  # it may have ended within its first epoch
        return Severity.INFO
    if attached and attached.details["class"] in _ADVANCED_ON_DEMAND:
        return Severity.WARNING if (attached.details["period"] or 1) > 1 else Severity.INFO
    return Severity.WARNING


def _is_as_long_as(attached: AttachedScheduler, updates: int) -> bool:
    if horizon := attached.details["horizon"]:
        return math.isclose(horizon, updates, rel_tol=_LENGTH_TOLERANCE)
    return updates in attached.details["numbers"]


def _given_a_metric(rank: Rank, schedule: LrSchedule) -> Fault | None:
    """Find a scheduler that takes a loss for its position, which then falls as training goes on."""
    if schedule.counts_own_steps or "ReduceLROnPlateau" in schedule.classes:
        return None
    positions = [advance.outcome.get("position") or 0 for advance in schedule.advances]
    is_fractional = all(position != round(position) for position in positions)
    if len(positions) < _MIN_REPEATS or not is_fractional or positions[-1] >= positions[0]:
        return None
    return _fault(
        rank,
        schedule,
        f"The scheduler takes its argument for its position, which goes from {positions[0]:.3g} "
        f"back to {positions[-1]:.3g}.",
        "Call scheduler.step() with no argument. Only ReduceLROnPlateau takes a metric.",
    )


def _given_a_constant(rank: Rank, updates: list[Update], schedule: LrSchedule) -> Fault | None:
    advances = schedule.advances
    positions = {advance.outcome.get("position") for advance in advances}
    if schedule.counts_own_steps or len(advances) < _MIN_REPEATS or len(positions) > 1:
        return None
    # `scheduler.step(epoch)` after each batch gives one position for a whole epoch.
    if None in positions or (finished_epochs(rank, updates) or 0) < _MIN_REPEATS:
        return None
    return _fault(
        rank,
        schedule,
        f"The scheduler is put at position {positions.pop():g} in all {len(advances):,} calls, so "
        "the rate never changes.",
        "Call scheduler.step() with no argument, or with a position that grows.",
    )


def _made_anew(rank: Rank, updates: list[Update], schedules: list[LrSchedule]) -> Fault | None:
    """Find one line that makes scheduler after scheduler, each of which advances only once."""
    if len(schedules) < _MIN_REPEATS or any(len(each.advances) > 1 for each in schedules):
        return None
    origins = {each.origin.stack if each.origin else () for each in schedules}
    if len(origins) > 1 or len({each.position for each in schedules}) > 1:
        return None
    # Those that multiply the current rate at every call work all the same.
    if not schedules[0].horizon and len({highest_rate(update) for update in updates}) > 2:
        return None
    return _fault(
        rank,
        schedules[0],
        f"The scheduler is made anew {len(schedules):,} times, and each advances only once.",
        "Make the scheduler once, before the loop.",
    )


def _overwritten(rank: Rank, updates: list[Update], schedule: LrSchedule) -> Fault | None:
    applied = highest_rate(updates[0])
    advances = between(schedule.advances, updates[0].call.seq, updates[-1].call.seq)
    ignored = []
    for advance in advances:
        rate = rate_after(advance)
        if not math.isnan(rate) and not _is_same_rate(rate, applied):
            ignored.append(advance)
    if len(ignored) < _MIN_REPEATS or not rank.ended_well:  # a constant warm-up may be set by hand
        return None
    return _fault(
        rank,
        schedule,
        f"The scheduler sets other rates, but all {len(updates):,} updates use {applied:g}.",
        "Remove the line that sets the rate again before each update.",
        site(updates[-1].call),
    )


def _is_same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_RATE_TOLERANCE)


def _fault(
    rank: Rank, schedule: LrSchedule, message: str, remedy: str, sites: Sequence[Site] = ()
) -> Fault:
    return Fault(
        step=schedule.advances[0].step,
        ranks=[rank.number],
        message=message,
        sites=[*site(schedule.advances[0]), *site(schedule.origin, "makes it"), *sites],
        remedy=remedy,
    )
