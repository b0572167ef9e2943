"""Finds clipping that comes at the wrong time in every step, or that finds no gradient."""

from collections.abc import Iterator
from itertools import takewhile

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import ClipEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step, StepEnding, by_segment
from ranktrace._analyzer.training.gradient_history import limits_gradients
from ranktrace._tracer.format.vocabulary import Kind, Role

# One step in which clipping finds nothing may have had a zero gradient in the clipped part.
_MIN_EMPTY_STEPS = 2


@rule(
    "clip-before-backward",
    Category.UPDATE,
    Severity.ERROR,
    needs=[needs.clipping, needs.optimizer],
    also_reads=[Probe.CLIPPING],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Clipping misses the gradients that the update applies.

    **Why it matters.** Nothing protects the weights from the first bad batch. The call comes before
    backward or after the update, or it is given no parameter that has a gradient.

    ```python
    clip_grad_norm_(model.parameters(), 1.0)
    loss.backward()
    optimizer.step()
    ```

    **Fix.** Clip between the last backward and `optimizer.step()`.

    **Not reported.** Clipping inside a closure, and a call that only measures the norm. Clipping
    after each micro-batch is for `accumulated-gradient-altered`.
    """
    clipping = [step for step in rank.steps if step.ending == StepEnding.UPDATE and _clips(step)]
    for steps in by_segment(clipping):
        if all(map(_clips_before_backward, steps)):
            yield _misplaced(rank, steps[0])
            return
        last_empty = list(takewhile(_clips_nothing, reversed(steps)))
        if len(last_empty) >= _MIN_EMPTY_STEPS:
            yield _finds_no_gradient(rank, last_empty[-1])
            return


def _clips(step: Step) -> list[ClipEvent]:
    return [clip for clip in step.of_kind(Kind.CLIP) if limits_gradients(clip)]


def _clips_before_backward(step: Step) -> bool:
    """Return whether the first and the last clip precede the first and the last backward pass."""
    clips = _clips(step)
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards:
        return False
    return clips[0].seq < backwards[0].seq and clips[-1].seq < backwards[-1].seq


def _clips_nothing(step: Step) -> bool:
    """Return whether every clip finds a norm of 0, although there are gradients to apply."""
    if not all(clip.value(Role.GRADIENT_NORM) == 0 for clip in _clips(step)):
        return False
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards or not backwards[-1].nonzero(Role.GRADIENT):
        return False
    # An engine may keep its gradients where torch's function does not look.
    if backwards[-1].inside(Kind.FRAMEWORK_BACKWARD):
        return False
    return all(any(update.gradients("norm").values()) for update in step.updates)


def _misplaced(rank: Rank, step: Step) -> Fault:
    clip = _clips(step)[0]
    begins_segment = step.number == 0 or rank.steps[step.number - 1].segment != step.segment
    # A step ends with its update, so a clip right after that is the first call of the next step.
    if not begins_segment and not step.last_before(clip, Kind.FORWARD, Kind.ZERO_GRAD):
        when = "after the update"
        number = step.number - 1
    else:
        when = "before backward"
        number = step.number
    return Fault(
        step=number,
        ranks=[rank.number],
        message=f"This clipping comes {when}, so the gradients are applied unclipped.",
        sites=site(clip) + site(step.of_kind(Kind.BACKWARD)[0], "makes the gradients"),
        remedy="Clip between the last backward and optimizer.step().",
    )


def _finds_no_gradient(rank: Rank, step: Step) -> Fault:
    return Fault(
        step=step.number,
        ranks=[rank.number],
        message="From here on this clipping finds no gradient, although the update applies some.",
        sites=site(_clips(step)[0]) + site(step.updates[0].call),
        remedy="Pass it the parameters that train. A generator such as model.parameters() can be "
        "used only once.",
        severity=Severity.WARNING,
    )
