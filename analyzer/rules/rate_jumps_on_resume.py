"""Finds a learning rate that does not go on from where it was at the checkpoint."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.first_fault import first_fault
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.resumed_rates import ResumedRates
from ranktrace._analyzer.training.resumes import Resume, needs_a_resume, resumes


@rule(
    "rate-jumps-on-resume",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs_a_resume],
    explained_by=["resume-without-scheduler-state"],
    also_reads=[Probe.SCHEDULERS, Probe.DATA],
)
def check(run: Run) -> Iterator[Fault]:
    """After a resume, the learning rate goes back in its schedule, or jumps ahead.

    The rates themselves are compared, so the schedule may be a scheduler or a function of the step.

    **Why it matters.** A warm-up or a high rate in the middle of training undoes a part of it, and
    the decay ends at the wrong step.

    ```python
    for step in range(steps_left):  # and not range(checkpoint["step"], steps)
        optimizer.param_groups[0]["lr"] = rate_at(step)
    ```

    **Fix.** Restore the step from which the rate is computed. Build the scheduler before you load
    the optimizer's state, and then load its own.

    **Not reported.** A new optimizer, other data, a cyclic schedule, and a rollback of the same
    optimizer. It is info if the rate is a new one, the schedule is laid out anew, or the old one
    had come to its end, since those may be choices.
    """
    yield from first_fault(map(_judge, resumes(run)))


def _judge(resume: Resume) -> Fault | None:
    if resume.has_other_dataset:
        return None
    rates = ResumedRates(resume)
    severity = Severity.INFO if rates.is_a_new_schedule else None
    if (index := rates.repeated_from()) is not None:
        step = resume.name_step(resume.before.updates[index].step)
        what = f"the rate goes back to {rates.after[0]:.3g}, as in {step}"
    elif positions := rates.position_jump():
        what = f"the scheduler goes on from position {positions[1]:g} and not {positions[0]:g}"
    elif rates.jumps():
        what = f"the rate jumps to {rates.after[0]:.3g}"
        severity = Severity.INFO
    else:
        return None
    rank, first = resume.after.rank, resume.after.updates[0]
    sites = site(resume.last_load("scheduler"))
    if schedule := resume.after.schedule:
        sites += site(schedule.origin, "the scheduler")
    sites += site(resume.last_load("optimizer")) + site(first.call)
    return Fault(
        step=resume.step,
        ranks=[rank.number],
        message=f"Training goes on from {resume.origin}, at a rate of {rates.before[-1]:.3g}, but "
        f"{what}.",
        sites=sites + site(optimizer_declaration(rank, first)),
        remedy="Restore the step or the scheduler from which the rate is computed, and build the "
        "scheduler before you load the optimizer.",
        severity=severity,
    )
