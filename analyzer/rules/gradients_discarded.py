"""Finds gradients that are erased as a habit: of micro-batches, or just before the update."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.trace.steps import Step, StepEnding, by_segment
from ranktrace._analyzer.training.gradient_discards import discarded_backwards, emptied_updates
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# A guard against bad batches discards now and then. A misplaced `zero_grad()` does so at least
# twice, and before nearly every update: an epoch's short last accumulation may be spared.
_MIN_DISCARDS = 2
_MIN_SHARE_OF_UPDATES = 0.8


@rule(
    "gradients-discarded",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
    silence_needs=[needs.gradient_values],
    also_reads=[Probe.MODULES, Probe.SCALER],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Gradients of fresh batches are erased before any update has used them, again and again.

    **Why it matters.** An accumulation that clears after every micro-batch trains on a fraction
    of the data at the full cost. Clearing just before `step()` trains on nothing.

    ```python
    for index, batch in enumerate(loader):
        optimizer.zero_grad()
        model(batch).backward()
        if index % 4 == 3:
            optimizer.step()
    ```

    **Fix.** Clear the gradients once for each update, right after it.

    **Not reported.** Overflowed steps, an occasional guard, two passes over one batch as in SAM,
    gradients that are kept aside and combined by hand, and a backward that feeds another
    optimizer or an input.
    """
    for steps in by_segment(rank.steps):
        if fault := _erased_before_the_update(rank, steps) or _erased_micro_batches(rank, steps):
            yield fault
            return


def _is_habit(discards: int, updates: int) -> bool:
    return discards >= _MIN_DISCARDS and discards >= _MIN_SHARE_OF_UPDATES * updates


def _erased_micro_batches(rank: Rank, steps: list[Step]) -> Fault | None:
    discarded = discarded_backwards(steps)
    updating_steps = {step.number for step in steps if step.ending == StepEnding.UPDATE}
    just_before_an_update = [each for each in discarded if each.step + 1 in updating_steps]
    if not _is_habit(len(just_before_an_update), len(updating_steps)):
        return None
    first = discarded[0]
    all_backwards = counted(len(rank.of_kind(Kind.BACKWARD)), "backward pass")
    return Fault(
        step=first.step,
        ranks=[rank.number],
        message="The gradients of this backward are erased before an update has used them, "
        "and only the last batch before each update counts.",
        sites=site(first.erased_by(rank), "erases them") + site(first.backward),
        consequence=f"As a result {len(discarded)} of {all_backwards} were for nothing.",
        remedy="Clear the gradients once for each update, right after it.",
    )


def _erased_before_the_update(rank: Rank, steps: list[Step]) -> Fault | None:
    segment = range(steps[0].number, steps[-1].number + 1)
    effects = [effect for effect in update_effects(rank) if effect.update.step in segment]
    emptied = emptied_updates(rank, effects)
    if not emptied:
        return None
    first = emptied[0]
    same_line = [each for each in effects if each.update.call.stack == first.update.call.stack]
    updates_since = sum(effect.update.step >= first.update.step for effect in same_line)
    if not _is_habit(len(emptied), updates_since):
        return None
    # Where step() comes before backward, the fault starts with an update that had nothing to lose.
    start = first.update if same_line[0].with_nonzero_gradient else same_line[0].update
    return Fault(
        step=start.step,
        ranks=[rank.number],
        message="The gradients are erased between backward and the update, which therefore "
        "has none.",
        sites=site_of_first(first.early_zero_grads, "erases them")
        + site(first.update.call)
        + site(first.last_backward),
        consequence=f"As a result {counted(len(emptied), 'update')} learned nothing.",
        remedy="Clear the gradients after the update, or before backward.",
        severity=Severity.ERROR,
    )
