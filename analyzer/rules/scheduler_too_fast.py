from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.lr_decay import DecayEnd
from ranktrace._analyzer.training.lr_schedules import LrSchedule, batches_of, lr_schedules
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

_STRETCH = "If this is meant, multiply every length in the schedule by {}, the warm-up too."
# A schedule's length over the advances that were made. Left as it was, it is at most 1/2.
# Stretched, it may fall a little short of 1, since each epoch is padded for the processes.
_MUCH_TOO_SHORT, _NEARLY = 0.6, 0.8


class _Fit(Enum):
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
        advances = _own_advances(schedule)
        # Before the first update, a scheduler may be catching up with a checkpoint.
        bursts = [burst for burst in _bursts(schedule, advances) if burst[0].step > 0]
        hasty = [burst for burst in bursts if len(burst) > 1]
        is_usual = 2 * len(hasty) > len(bursts)
        from_two_lines = all(burst[0].stack != burst[-1].stack for burst in hasty)
        if (len(hasty) > 1 and (is_usual or from_two_lines)) or (
            is_usual and _per_process(hasty[0][0])
        ):
            pace = Counter(map(len, hasty)).most_common(1)[0][0]
            fit = _fit(rank, schedule)
            if fit is not _Fit.STRETCHED or not _per_process(hasty[0][0]):
                yield _fault(rank, advances, hasty[0], pace, fit)


def _bursts(schedule: LrSchedule, advances: list[Event]) -> list[list[Event]]:
    """The advances of one step that no update of their optimizer separates."""
    updates = [update.call.last_seq for update in schedule.updates]
    together = groupby(advances, key=lambda each: (each.step, bisect(updates, each.seq)))
    return [list(burst) for _, burst in together]


def _own_advances(schedule: LrSchedule) -> list[Event]:
    """An argument is a position or a metric. Only a framework's repeats of it are suspect."""
    own: list[Event] = []
    for event in schedule.advances:
        moved = not own or own[-1].outcome["position"] != event.outcome["position"]
        if not event.details["has_argument"] or (moved and _per_process(event)):
            own.append(event)
    return own


def _per_process(advance: Event) -> bool:
    call = advance.inside(Kind.FRAMEWORK_SCHEDULER_STEP)
    return call is not None and call.details["per_process"] and len(call.children) > 1


def _fault(rank: Rank, advances: list[Event], burst: list[Event], pace: int, fit: _Fit) -> Fault:
    first, may_be_meant = burst[0], fit is _Fit.STRETCHED
    if _per_process(first):
        message = (
            "Accelerate advances a prepared scheduler once for each process, so the schedule "
            f"runs {pace} times as fast as the calls of step()."
        )
        remedy = "Pass step_scheduler_with_optimizer=False to Accelerator."
        if may_be_meant := fit is _Fit.UNKNOWN:
            message += " The trace cannot tell whether it was stretched to match."
    else:
        which = "each" if first.stack == burst[-1].stack else "one"
        message = f"The scheduler advances {pace} times for {which} update."
        remedy = "Call scheduler.step() once, after optimizer.step()."
    if fit is _Fit.STRETCHED:
        remedy = "If the schedule is counted in these calls, see that its warm-up is too."
    elif may_be_meant:
        remedy = f"See that every length in it is {pace} times the updates that it should take."
    else:
        remedy += f" {_STRETCH.format(pace)}"
    began_at_once = first.step == 1 and advances[0].stack == first.stack
    return Fault(
        step=advances[0].step if began_at_once else first.step,
        ranks=[rank.number],
        message=message,
        sites=[each for call in burst for each in site(call)],
        consequence=_consequence(rank, advances),
        remedy=remedy,
        severity=Severity.INFO if may_be_meant else None,
    )


def _consequence(rank: Rank, advances: list[Event]) -> str:
    total = f"As a result it advanced {len(advances)} times in {counted(rank.step_count, 'step')}"
    spent = [event for event in advances if not any(event.outcome["lr"])]
    if spent and spent[-1] is advances[-1] and spent[0].step < rank.step_count:
        return f"{total}, and the learning rate is 0 from step {spent[0].step}."
    return f"{total}."


def _fit(rank: Rank, schedule: LrSchedule) -> _Fit:
    """Whether its lengths were stretched for the pace at which it advances."""
    rates, position, end = schedule.rates, schedule.position, schedule.end
    if len(rates) > 1 and all(rate == rates[0] for rate in rates):
        return _Fit.STRETCHED
    # A stated length that has passed may be that of a warm-up alone.
    if schedule.horizon and schedule.horizon >= _NEARLY * position:
        end = DecayEnd(schedule.horizon, schedule.horizon)
    if end and end.latest <= _MUCH_TOO_SHORT * position:
        return _Fit.TOO_SHORT
    if end and end.latest >= _NEARLY * position and _NEARLY * end.earliest <= position:
        return _Fit.STRETCHED
    # A cosine that falls below its middle, say, ends elsewhere than its curve suggests.
    if position in schedule.numbers and len(rates) > 1 and rates[-1] < rates[-2]:
        return _Fit.STRETCHED
    if _per_process(schedule.advances[0]) and _counts_batches(rank, schedule, end):
        return _Fit.STRETCHED  # and too long, which `schedule-unfinished` says
    is_warming_up = all(rate < following for rate, following in pairwise(rates))
    return _Fit.UNKNOWN if end or is_warming_up or _rests_in_time(schedule) else _Fit.TOO_SHORT


def _counts_batches(rank: Rank, schedule: LrSchedule, end: DecayEnd | None) -> bool:
    if not schedule.updates:
        return False
    length = schedule.position * batches_of(rank, schedule.updates) / len(schedule.updates)
    ends = [end] if end else [DecayEnd(number, number) for number in schedule.numbers]
    return length > 1.5 * schedule.position and any(e.is_near(length, 0.1 * length) for e in ends)


def _rests_in_time(schedule: LrSchedule) -> bool:
    """For a schedule with no end, such as a warm-up alone or a decay in stages.

    If it was stretched, its rate comes to rest only after a whole call of the framework.
    """
    rates, rests = schedule.rates, []
    for index in range(1, len(rates) - 1):
        if rates[index - 1] != rates[index] == rates[index + 1]:
            # A warm-up written as (step + 1) / length reaches its peak one advance early.
            late = [index + 1] if rates[index] > rates[index - 1] else []
            rests.append(any(_ends_a_call(schedule.advances[at]) for at in [index, *late]))
    return bool(rests) and all(rests)


def _ends_a_call(advance: Event) -> bool:
    call = advance.inside(Kind.FRAMEWORK_SCHEDULER_STEP)
    return call is not None and call.children[-1] is advance
