"""Finds a scheduler that counts from 0 although its optimizer's state was restored."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import LoadStateEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.checkpoints import is_empty_optimizer_load, state_loads
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules
from ranktrace._analyzer.training.resumes import resumes

# These derive each rate from the optimizer's current one, which is restored with the optimizer.
_POSITION_DOES_NOT_MATTER = {"ExponentialLR", "ConstantLR"}


@rule(
    "resume-without-scheduler-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs.scheduler],
    also_reads=[Probe.SCHEDULERS],
)
def check(run: Run) -> Iterator[Fault]:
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
    for fault in _restarted_schedulers(run):
        if not _follows_another_schedule(run, fault.step):
            yield fault


def _follows_another_schedule(run: Run, step: int) -> bool:
    """Return whether a resume from an earlier attempt has a scheduler unlike that attempt's."""
    for resume in resumes(run):
        old, new = resume.before.schedule, resume.after.schedule
        if resume.step == step and resume.before.run is not run and old and new:
            return not _is_laid_out_like(new, old)
    return False


@per_rank
def _restarted_schedulers(rank: Rank) -> Iterator[Fault]:
    for schedule in lr_schedules(rank):
        load = _optimizer_restore(rank, schedule)
        if load is None:
            continue
        updates = [update for update in schedule.updates if update.call.seq > load.seq]
        if not updates or not _starts_from_zero(rank, schedule, updates[0]):
            continue
        if _repeats_early_rates(rank, schedule):
            count = load.details["updates"]
            restored = f"restored after {count} updates" if count else "restored"
            yield Fault(
                step=updates[0].step,
                ranks=[rank.number],
                message=f"The optimizer is {restored}, but its scheduler starts again from 0.",
                sites=site(load)
                + site(schedule.origin, "is not restored")
                + site(schedule.advances[0]),
                remedy="Save the scheduler's state_dict() too, and load it.",
            )


def _optimizer_restore(rank: Rank, schedule: LrSchedule) -> LoadStateEvent | None:
    """Return the last load of state into a scheduler's optimizer before it first advanced."""
    if not schedule.updates:
        return None
    for load in reversed(state_loads(rank, "optimizer", before=schedule.advances[0].seq)):
        if load.subject in schedule.updates[0].optimizers and not is_empty_optimizer_load(load):
            return load
    return None


def _starts_from_zero(rank: Rank, schedule: LrSchedule, first_update: Update) -> bool:
    """Return whether a scheduler is neither told its position, nor fast-forwarded, nor loaded."""
    return (
        schedule.initial_position == 0
        and schedule.counts_own_steps
        and not schedule.calls_before(first_update.call.seq)
        and all(load.subject != schedule.label for load in state_loads(rank, "scheduler"))
    )


def _repeats_early_rates(rank: Rank, schedule: LrSchedule) -> bool:
    """Return whether starting from 0 goes through rates that were meant for the beginning."""
    rates = [advance.outcome["lr"] for advance in schedule.advances]
    is_constant = len(rates) > 1 and all(each == rates[0] for each in rates)
    if is_constant or set(schedule.classes) <= _POSITION_DOES_NOT_MATTER:
        return False
    start = schedule.advances[0].seq
    earlier = [other for other in lr_schedules(rank) if other.advances[0].seq < start]
    return not earlier or any(_is_laid_out_like(schedule, other) for other in earlier)


def _is_laid_out_like(schedule: LrSchedule, earlier: LrSchedule) -> bool:
    if schedule.classes != earlier.classes:
        return False
    if schedule.classes != ["LambdaLR"] or earlier.horizon:
        return True
    # A LambdaLR that adds the restored step to its own opens with another rate.
    return earlier.advances[0].outcome["lr"] == schedule.advances[0].outcome["lr"]
