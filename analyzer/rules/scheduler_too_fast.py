from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise

from tracer.format.vocabulary import Kind

from .. import needs
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rank_by_rank, rule
from ..schedules import Schedule, schedules
from ..words import counted

_STRETCH = "If this is meant, multiply every length in the schedule by {}, the warm-up too."


@rule("scheduler-too-fast", Category.SCHEDULE, Severity.WARNING, needs=[needs.scheduler])
@rank_by_rank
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
    `step_scheduler_with_optimizer=False`. Or keep the pace and stretch the whole schedule. A trace
    cannot tell whether a warm-up was stretched, so such a schedule is reported too. One with no
    warm-up that ends exactly with the run is `info`.

    **Not reported.** Fast-forwarding on resume, the children of `SequentialLR`, and
    `step(epoch)` with an explicit position.
    """
    for schedule in schedules(rank):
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
            yield _fault(rank, advances, hasty[0], pace)


def _bursts(schedule: Schedule, advances: list[Event]) -> list[list[Event]]:
    """The advances of one step that no update of their optimizer separates."""
    updates = [update.call.last_seq for update in schedule.updates]
    together = groupby(advances, key=lambda each: (each.step, bisect(updates, each.seq)))
    return [list(burst) for _, burst in together]


def _own_advances(schedule: Schedule) -> list[Event]:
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


def _fault(rank: Rank, advances: list[Event], burst: list[Event], pace: int) -> Fault:
    first = burst[0]
    if _per_process(first):
        message = (
            "Accelerate advances a prepared scheduler once for each process, so the schedule "
            f"runs {pace} times as fast as the calls of step()."
        )
        remedy = "Pass step_scheduler_with_optimizer=False to Accelerator."
    else:
        which = "each" if first.stack == burst[-1].stack else "one"
        message = f"The scheduler advances {pace} times for {which} update."
        remedy = "Call scheduler.step() once, after optimizer.step()."
    began_at_once = first.step == 1 and advances[0].stack == first.stack
    return Fault(
        step=advances[0].step if began_at_once else first.step,
        ranks=[rank.number],
        message=message,
        sites=[each for call in burst for each in site(call)],
        consequence=_consequence(rank, advances),
        remedy=f"{remedy} {_STRETCH.format(pace)}",
        severity=Severity.INFO if _fits_the_run(rank, advances) else None,
    )


def _consequence(rank: Rank, advances: list[Event]) -> str:
    total = f"As a result it advanced {len(advances)} times in {counted(rank.step_count, 'step')}"
    spent = [event for event in advances if not any(event.outcome["lr"])]
    if spent and spent[-1] is advances[-1] and spent[0].step < rank.step_count:
        return f"{total}, and the learning rate is 0 from step {spent[0].step}."
    return f"{total}."


def _fits_the_run(rank: Rank, advances: list[Event]) -> bool:
    """Its length was stretched to match, and it has no warm-up that may have been forgotten."""
    last = advances[-1]
    rates = [rate for event in advances for rate in event.outcome["lr"][:1]]
    never_rises = all(isinstance(b, int | float) and b <= a for a, b in pairwise(rates))
    return rank.ended_well and last.details["horizon"] == last.outcome["position"] and never_rises
