from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..rule import rule
from ..run import Run
from ..steps import Ending, Step


@rule(
    "clip-before-backward", Category.UPDATE, Severity.ERROR, needs=[needs.clipping, needs.optimizer]
)
def check(run: Run) -> Iterator[Fault]:
    """Gradients are clipped before they exist, so the update is not clipped.

    **Why it matters.** Nothing protects the weights from the first bad batch.

    ```python
    clip_grad_norm_(model.parameters(), 1.0)
    loss.backward()
    optimizer.step()
    ```

    **Fix.** Clip between the last backward and `optimizer.step()`.

    **Not reported.** Clipping inside a closure, or after each micro-batch.
    """
    for rank in run.ranks.values():
        steps = [
            step for step in rank.steps if step.ending == Ending.UPDATE and step.of_kind(Kind.CLIP)
        ]
        early = [step for step in steps if _is_too_early(step)]
        if early and len(early) == len(steps):
            step = early[0]
            clip = step.of_kind(Kind.CLIP)[-1]
            follows_an_update = bool(clip.value(Role.GRADIENT_NORM)) and step.number > 0
            yield Fault(
                step=step.number - follows_an_update,
                ranks=[rank.number],
                message="This clipping comes "
                f"{'after the update' if follows_an_update else 'before backward'}, so the "
                "gradients are applied unclipped.",
                sites=site(clip) + site(step.of_kind(Kind.BACKWARD)[0], "makes the gradients"),
                remedy="Clip between the last backward and optimizer.step().",
            )


def _is_too_early(step: Step) -> bool:
    backwards = step.of_kind(Kind.BACKWARD)
    return bool(backwards) and step.of_kind(Kind.CLIP)[-1].seq < backwards[0].seq
