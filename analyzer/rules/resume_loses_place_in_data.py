"""Finds a resume that repeats samples from before its checkpoint, or leaves some out."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.first_fault import first_fault
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.resumed_data import ResumedData, is_complete
from ranktrace._analyzer.training.resumes import Resume, needs_a_resume, resumes
from ranktrace._analyzer.training.rng import rng_draws
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# A loop that draws before each of so many steps picks its batches at random, and has no epochs.
_STEPS_WITH_DRAWS = 3


class _LostPlace(NamedTuple):
    what: str  # the end of the message
    is_certain: bool = True


@rule(
    "resume-loses-place-in-data",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs_a_resume],
    silence_needs=[needs.input_values],
    also_reads=[Probe.DATA],
)
def check(run: Run) -> Iterator[Fault]:
    """After a resume, batches from before the checkpoint come again, or batches are left out.

    **Why it matters.** Some samples count twice and others are never seen. A job that is restarted
    often may never get to the end of its data.

    ```python
    batches = islice(loader, checkpoint["step"], None)  # but each step took several batches
    ```

    **Fix.** Save the epoch, the number of batches used and the state of the generator that
    shuffles. Restore the order first, and then skip exactly those batches.

    **Not reported.** A new optimizer, other data, a resume between epochs, a new shuffle from the
    start of an epoch, and the steps after the checkpoint that a crash had lost. It is info if the
    interrupted epoch is begun again and run to its end, if a seed brings an earlier epoch's order
    back, or if batches are skipped that the earlier job had gone on to, as after a loss spike.
    """
    yield from first_fault(map(_judge, resumes(run)))


def _judge(resume: Resume) -> Fault | None:
    data = ResumedData(resume)
    if not data.is_known:
        return None
    found = [_repeats(resume, data), _reshuffles(data), _skips(resume, data)]
    lost = max(filter(None, found), key=lambda each: each.is_certain, default=None)
    if lost is None:
        return None
    first = data.after[0]
    sites = site(first.source.batch.event if first.source else first.forward)
    if data.first_pass:
        sites += site(data.first_pass.start, "begins the pass")
    return Fault(
        step=resume.step,
        ranks=[resume.after.rank.number],
        message=f"Training goes on from {resume.origin}, but {lost.what}.",
        sites=sites + site(resume.file_load) + site(resume.last_load("optimizer")),
        remedy="Save the epoch, the number of batches used and the shuffling generator's state, "
        "and go on from exactly there.",
        severity=None if lost.is_certain else Severity.INFO,
    )


def _repeats(resume: Resume, data: ResumedData) -> _LostPlace | None:
    index = data.repeated_from()
    if index is None:
        return None
    step = resume.name_step(data.before[index].forward.step)
    count = len(data.before) - index
    what = f"with the data of {step}, which is {counted(count, 'batch')} back"
    if data.last_pass is None:
        return _LostPlace(what, _is_no_epoch_start(resume, data, index))
    in_last_epoch = len(data.epochs_before[-1])
    if data.was_between_epochs and not data.discarded:
        return _repeated_epoch(data, index, what)
    if count > in_last_epoch:  # an earlier epoch's order, which the other checks judge
        return None
    if count < in_last_epoch or data.discarded:
        return _LostPlace(what)
    # An epoch that is begun again on purpose is run to its end.
    was_stopped = len(data.epochs_after) == 1 and not resume.after.rank.ended_well
    if is_complete(data.epochs_after[0]) or was_stopped:
        return _LostPlace("its epoch begins again with the same batches", is_certain=False)
    return _LostPlace(f"{what}, and it never gets to the end of that epoch")


def _repeated_epoch(data: ResumedData, index: int, what: str) -> _LostPlace | None:
    """Judge a resume between epochs that begins with batches which came before."""
    starts = [epoch[0] for epoch in data.epochs_before]
    if not any(start is data.before[index] for start in starts):
        return _LostPlace(what)
    orders = {epoch[0].content for epoch in data.epochs_before + data.epochs_after}
    if len(orders) == 1 or data.last_pass is None or data.first_pass is None:
        return None
    old, new = data.last_pass.start.details, data.first_pass.start.details
    if old.get("shuffle") is False or old["sampler"] == "SequentialSampler":
        return None
    if "epoch" in old and "epoch" in new and new["epoch"] <= old["epoch"]:
        return _LostPlace(f"with the sampler's epoch {new['epoch']}, which was complete")
    # A job that is seeded at its start brings back the first order, but no later one.
    is_first_order = data.before[0].has_samples_of(data.after[0])
    return _LostPlace(f"in the order of an earlier epoch, {what}", not is_first_order)


def _is_no_epoch_start(resume: Resume, data: ResumedData, index: int) -> bool:
    """Return whether a loop without a loader cannot be beginning an epoch at an earlier batch."""
    if _draws_every_batch(resume):
        return True
    if data.before[index].has_samples_of(data.before[0]):
        # Had the first epoch been complete, or been begun again on purpose, more would recur.
        contents = [batch.content for batch in data.after]
        is_one_pass = index == 0 and len(set(contents)) == len(contents) > len(data.before)
        return is_one_pass and resume.after.rank.ended_well
    # A whole epoch before it would be longer than the interrupted one.
    return index <= len(data.before) - index


def _draws_every_batch(resume: Resume) -> bool:
    rank = resume.before.rank
    updates = resume.before.updates[1:][-_STEPS_WITH_DRAWS:]
    for update in updates:
        draws = rng_draws(rank, rank.steps[update.step])
        if not any(not draw.inside and draw.seen_at.kind == Kind.FORWARD for draw in draws):
            return False
    return len(updates) == _STEPS_WITH_DRAWS


def _reshuffles(data: ResumedData) -> _LostPlace | None:
    count = data.samples_seen_again()
    if not count:
        return None
    return _LostPlace(f"the rest of its epoch has at least {count} of the same samples again")


def _skips(resume: Resume, data: ResumedData) -> _LostPlace | None:
    count = data.skipped_batches()
    if not count:
        return None
    what = f"it leaves out the next {counted(count, 'batch')}"
    return _LostPlace(what, is_certain=not resume.updates_after_checkpoint)
