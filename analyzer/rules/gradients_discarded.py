from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding, by_segment
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Role

_USUALLY = 0.8


@rule(
    "gradients-discarded",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
    silence_needs=[needs.gradient_values],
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
        if faults := _erased_before_the_update(rank, steps) or _erased_micro_batches(rank, steps):
            yield from faults
            return


def _erased_micro_batches(rank: Rank, steps: list[Step]) -> list[Fault]:
    updating = [step for step in steps if step.ending == StepEnding.UPDATE]
    lost = [
        s
        for s in steps
        if s.ending == StepEnding.SKIPPED
        and not s.updates
        and s.last
        and not s.last.nonfinite(Role.GRADIENT)
    ]
    numbers = {step.number for step in lost}
    after_a_loss = [step for step in updating if step.number - 1 in numbers]
    if len(after_a_loss) < 2 or len(after_a_loss) < _USUALLY * len(updating):
        return []
    first = lost[0]
    return [
        Fault(
            step=first.number,
            ranks=[rank.number],
            message="The gradients of this backward are erased before an update has used them, "
            "and only the last batch before each update counts.",
            sites=site(
                next(iter(rank.steps[first.number + 1].of_kind(Kind.ZERO_GRAD)), None),
                "erases them",
            )
            + site(first.last),
            consequence=f"As a result {len(lost)} of "
            f"{counted(len(rank.of_kind(Kind.BACKWARD)), 'backward pass')} were for nothing.",
            remedy="Clear the gradients once for each update, right after it.",
        )
    ]


def _erased_before_the_update(rank: Rank, steps: list[Step]) -> list[Fault]:
    first_step, last_step = steps[0].number, steps[-1].number
    own = [
        effect for effect in update_effects(rank) if first_step <= effect.update.step <= last_step
    ]
    emptied = [effect for effect in own if _was_emptied(rank, effect)]
    if len(emptied) < 2:
        return []
    call, step = emptied[0].update.call, rank.steps[emptied[0].update.step]
    alike = [effect for effect in own if effect.update.call.stack == call.stack]
    backward = step.last_before(call, Kind.BACKWARD)
    if backward is None or len(emptied) < _USUALLY * sum(
        e.update.step >= step.number for e in alike
    ):
        return []
    # Where step() comes before backward, the first update has nothing to lose.
    first = step.number if alike[0].with_nonzero_gradient else alike[0].update.step
    return [
        Fault(
            step=first,
            ranks=[rank.number],
            message="The gradients are erased between backward and the update, which therefore "
            "has none.",
            sites=site(
                next(iter(step.between(backward, call, Kind.ZERO_GRAD)), None), "erases them"
            )
            + site(call)
            + site(backward),
            consequence=f"As a result {counted(len(emptied), 'update')} learned nothing.",
            remedy="Clear the gradients after the update, or before backward.",
            severity=Severity.ERROR,
        )
    ]


def _was_emptied(rank: Rank, effect: UpdateEffect) -> bool:
    if effect.with_nonzero_gradient or keys_of(effect.update.applied, "nonfinite"):
        return False
    step = rank.steps[effect.update.step]
    backward = step.last_before(effect.update.call, Kind.BACKWARD)
    if backward is None or not backward.nonzero(Role.GRADIENT) & effect.held:
        return False
    return bool(effect.with_gradient) or not _has_moved(step, effect)


def _has_moved(step: Step, effect: UpdateEffect) -> bool:
    """An optimizer may have taken the gradients to a master copy."""
    before = {key: each for event in step.events for key, each in event.hashes(Role.WEIGHT).items()}
    return any(before.get(key, each) != each for key, each in effect.update.weights("hash").items())
