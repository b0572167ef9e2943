"""Finds a scheduler that advances several times for an update, and tells whether that is meant.

It is meant if the schedule was *stretched*: its lengths were multiplied by the number of advances
for each update, so that it still ends with the run.
"""

import statistics
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import SchedulerStepEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import sites_of
from ranktrace._analyzer.training.lr_decay import DecayEnd
from ranktrace._analyzer.training.lr_schedules import (
    LrSchedule,
    count_micro_batches,
    framework_call_of,
    lr_schedules,
)
from ranktrace._analyzer.words import counted

# A schedule's length over the advances that were made. Left as it was, it is at most 1/2.
_MUCH_TOO_SHORT = 0.6
# Stretched, it may fall a little short of 1, since each epoch is padded for the processes.
_NEARLY = 0.8
# With accumulation there are at least twice as many micro-batches as updates, less the leftovers.
_MIN_BATCHES_PER_UPDATE = 1.5
# How far, as a share, a schedule's length may be from the number of micro-batches.
_BATCHES_TOLERANCE = 0.1

_Burst = list[
    SchedulerStepEvent
]  # the advances of one step that no update of their optimizer separates


class _Length(Enum):
    """Whether a schedule's lengths suit the pace at which it advances."""

    STRETCHED = auto()
    TOO_SHORT = auto()
    UNKNOWN = auto()


@rule("scheduler-too-fast", Category.SCHEDULE, Severity.WARNING, needs=[needs.scheduler])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A learning-rate scheduler advances more than once for each update.

    **Why it matters.** Warm-up and decay end early. A scheduler that Accelerate has prepared
    advances once for each process at every `step()`, so on 8 GPUs it runs 8 times too fast.
    Stepping it for each micro-batch does the same, and so does stepping it both after each batch
    and after each epoch.

    ```python
    scheduler = accelerator.prepare(get_linear_schedule_with_warmup(optimizer, 100, 1000))
    ```

    **Fix.** Advance it once for each update; with Accelerate, pass
    `step_scheduler_with_optimizer=False`. Or keep the pace and stretch the whole schedule. Under
    Accelerate the finding is `info` where the trace cannot tell whether that was done, as when the
    run stops early. So is a schedule that the loop advances often and that ends with the run.

    **Not reported.** A schedule that is stretched for Accelerate and so ends with the run,
    fast-forwarding on resume, the children of `SequentialLR`, and `step(epoch)` with an explicit
    position.
    """
    for schedule in lr_schedules(rank):
        advances = _counted_advances(schedule)
        # Before the first update, a scheduler may be catching up with a checkpoint.
        bursts = [burst for burst in _bursts(schedule, advances) if burst[0].step > 0]
        multiple = [burst for burst in bursts if len(burst) > 1]
        if not multiple or not _is_systematic(multiple, len(bursts)):
            continue
        length = _length_of(rank, schedule)
        if length == _Length.STRETCHED and _is_per_process(multiple[0][0]):
            continue  # as Accelerate expects
        yield _fault(rank, advances, multiple, length)


def _counted_advances(schedule: LrSchedule) -> list[SchedulerStepEvent]:
    """Return the advances that count a step.

    An argument is a position or a metric. Only a framework's repeats of such a call are suspect.
    """
    advances: list[SchedulerStepEvent] = []
    for advance in schedule.advances:
        moved = not advances or advances[-1].outcome["position"] != advance.outcome["position"]
        if not advance.details["has_argument"] or (moved and _is_per_process(advance)):
            advances.append(advance)
    return advances


def _bursts(schedule: LrSchedule, advances: list[SchedulerStepEvent]) -> list[_Burst]:
    update_ends = [update.call.last_seq for update in schedule.updates]
    groups = groupby(advances, key=lambda each: (each.step, bisect_right(update_ends, each.seq)))
    return [list(burst) for _, burst in groups]


def _is_systematic(multiple: list[_Burst], all_bursts: int) -> bool:
    """Return whether the bursts of several advances come from the loop, and not from a resume."""
    is_usual = 2 * len(multiple) > all_bursts
    if len(multiple) == 1:
        return is_usual and _is_per_process(multiple[0][0])
    # Two lines are one call after each batch and another after each epoch.
    return is_usual or all(burst[0].stack != burst[-1].stack for burst in multiple)


def _is_per_process(advance: SchedulerStepEvent) -> bool:
    """Return whether an advance is one of several that Accelerate makes, one for each process."""
    call = framework_call_of(advance)
    return call is not None and call.details["per_process"] and len(call.children) > 1


def _length_of(rank: Rank, schedule: LrSchedule) -> _Length:
    rates = schedule.rates
    position = schedule.position
    if len(rates) > 1 and all(rate == rates[0] for rate in rates):
        return _Length.STRETCHED  # a constant rate suits any pace
    end = schedule.end
    # A stated length that has passed may be that of a warm-up alone.
    if schedule.horizon and schedule.horizon >= _NEARLY * position:
        end = DecayEnd.at(schedule.horizon)
    if end and end.latest <= _MUCH_TOO_SHORT * position:
        return _Length.TOO_SHORT
    if end and end.latest >= _NEARLY * position and _NEARLY * end.earliest <= position:
        return _Length.STRETCHED
    # A cosine that falls below its middle, say, ends elsewhere than its curve suggests.
    if position in schedule.numbers and len(rates) > 1 and rates[-1] < rates[-2]:
        return _Length.STRETCHED
    if _is_per_process(schedule.advances[0]) and _counts_micro_batches(rank, schedule, end):
        return _Length.STRETCHED  # and too long, which `schedule-unfinished` says
    is_warming_up = all(rate < following for rate, following in pairwise(rates))
    if end or is_warming_up or _plateaus_begin_with_calls(schedule):
        return _Length.UNKNOWN
    return _Length.TOO_SHORT


def _counts_micro_batches(rank: Rank, schedule: LrSchedule, end: DecayEnd | None) -> bool:
    """Return whether a schedule would end with the run if it advanced for each micro-batch."""
    if not schedule.updates:
        return False
    batches = count_micro_batches(rank, schedule.updates)
    length = schedule.position * batches / len(schedule.updates)
    if length <= _MIN_BATCHES_PER_UPDATE * schedule.position:
        return False
    possible_ends = [end] if end else [DecayEnd.at(number) for number in schedule.numbers]
    return any(each.is_near(length, _BATCHES_TOLERANCE * length) for each in possible_ends)


def _plateaus_begin_with_calls(schedule: LrSchedule) -> bool:
    """Return whether the rate has plateaus, and reaches each with a whole call of the framework.

    That is the only sign of stretching in a schedule with no end, such as a warm-up alone or a
    decay in stages.
    """
    rates = schedule.rates
    has_plateau = False
    for index in range(1, len(rates) - 1):
        before, rate, after = rates[index - 1 : index + 2]
        if rate == before or rate != after:
            continue
        has_plateau = True
        if _ends_a_call(schedule.advances[index]):
            continue
        # A warm-up written as (step + 1) / length reaches its peak one advance early.
        is_early_peak = rate > before and _ends_a_call(schedule.advances[index + 1])
        if not is_early_peak:
            return False
    return has_plateau


def _ends_a_call(advance: SchedulerStepEvent) -> bool:
    call = framework_call_of(advance)
    return call is not None and call.children[-1] is advance


def _fault(
    rank: Rank, advances: list[SchedulerStepEvent], bursts: list[_Burst], length: _Length
) -> Fault:
    burst = bursts[0]
    first = burst[0]
    pace = statistics.mode(map(len, bursts))
    stretch = f"If this is meant, multiply every length in the schedule by {pace}, the warm-up too."
    severity = None
    if _is_per_process(first):
        message = (
            "Accelerate advances a prepared scheduler once for each process, so the schedule "
            f"runs {pace} times as fast as the calls of step()."
        )
        remedy = f"Pass step_scheduler_with_optimizer=False to Accelerator. {stretch}"
        if length == _Length.UNKNOWN:
            message += " The trace cannot tell whether it was stretched to match."
            remedy = f"See that every length in it is {pace} times the updates that it should take."
            severity = Severity.INFO
    else:
        which = "each" if first.stack == burst[-1].stack else "one"
        message = f"The scheduler advances {pace} times for {which} update."
        remedy = f"Call scheduler.step() once, after optimizer.step(). {stretch}"
        if length == _Length.STRETCHED:
            remedy = "If the schedule is counted in these calls, see that its warm-up is too."
            severity = Severity.INFO
    began_at_once = first.step == 1 and advances[0].stack == first.stack
    return Fault(
        step=advances[0].step if began_at_once else first.step,
        ranks=[rank.number],
        message=message,
        sites=sites_of(burst),
        consequence=_consequence(rank, advances),
        remedy=remedy,
        severity=severity,
    )


def _consequence(rank: Rank, advances: list[SchedulerStepEvent]) -> str:
    total = f"As a result it advanced {len(advances)} times in {counted(rank.step_count, 'step')}"
    at_zero = [advance for advance in advances if not any(advance.outcome["lr"])]
    if at_zero and at_zero[-1] is advances[-1] and at_zero[0].step < rank.step_count:
        return f"{total}, and the learning rate is 0 from step {at_zero[0].step}."
    return f"{total}."
