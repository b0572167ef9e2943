from collections.abc import Iterator
from itertools import takewhile

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding, by_segment
from ranktrace._tracer.format.vocabulary import Kind, Role

_NO_LIMIT = 1e6


@rule(
    "clip-before-backward", Category.UPDATE, Severity.ERROR, needs=[needs.clipping, needs.optimizer]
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

    **Not reported.** Clipping inside a closure or after each micro-batch, and a call that only
    measures the norm.
    """
    clipping = (step for step in rank.steps if step.ending == StepEnding.UPDATE and _clips(step))
    for steps in by_segment(clipping):
        if faults := list(_in_segment(rank, steps)):
            yield from faults
            return


def _in_segment(rank: Rank, steps: list[Step]) -> Iterator[Fault]:
    empty = list(takewhile(_finds_nothing, reversed(steps)))
    if all(map(_is_too_early, steps)):
        yield _misplaced(rank, steps[0])
    elif len(empty) > 1:
        yield Fault(
            step=empty[-1].number,
            ranks=[rank.number],
            message="From here on this clipping finds no gradient, although the update "
            "applies some.",
            sites=site(_clips(empty[-1])[0]) + site(empty[-1].updates[0].call),
            remedy="Pass it the parameters that train. A generator such as "
            "model.parameters() can be used only once.",
            severity=Severity.WARNING,
        )


def _clips(step: Step) -> list[Event]:
    return [clip for clip in step.of_kind(Kind.CLIP) if (clip.details["limit"] or 0) < _NO_LIMIT]


def _is_too_early(step: Step) -> bool:
    clips, backwards = _clips(step), step.of_kind(Kind.BACKWARD)
    return bool(backwards) and all(clips[at].seq < backwards[at].seq for at in (0, -1))


def _finds_nothing(step: Step) -> bool:
    """An engine may keep its gradients where torch's function does not look."""
    return all(clip.value(Role.GRADIENT_NORM) == 0 for clip in _clips(step)) and any(
        backward.nonzero(Role.GRADIENT) and not backward.inside(Kind.FRAMEWORK_BACKWARD)
        for backward in step.of_kind(Kind.BACKWARD)[-1:]
        if all(any(update.gradients("norm").values()) for update in step.updates)
    )


def _misplaced(rank: Rank, step: Step) -> Fault:
    clip = _clips(step)[0]
    is_first = step.number == 0 or rank.steps[step.number - 1].segment != step.segment
    is_late = not is_first and not step.last_before(clip, Kind.FORWARD, Kind.ZERO_GRAD)
    return Fault(
        step=step.number - is_late,
        ranks=[rank.number],
        message=f"This clipping comes {'after the update' if is_late else 'before backward'}, so "
        "the gradients are applied unclipped.",
        sites=site(clip) + site(step.of_kind(Kind.BACKWARD)[0], "makes the gradients"),
        remedy="Clip between the last backward and optimizer.step().",
    )
