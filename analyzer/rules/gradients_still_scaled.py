import math
from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..steps import Step
from ..summary import scaling_of


@rule("gradients-still-scaled", Category.PRECISION, Severity.ERROR, needs=[needs.scaler])
def check(run: Run) -> Iterator[Fault]:
    """Gradients of a scaled loss are clipped, or applied, before they are unscaled.

    **Why it matters.** Clipped first and unscaled afterwards, they are thousands of times too
    small. Applied without unscaling, they are as much too large, and overflows are not skipped.

    ```python
    scaler.scale(loss).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    ```

    **Fix.** Call `scaler.unscale_(optimizer)` before clipping, and update by
    `scaler.step(optimizer)`.

    **Not reported.** A scale of 1, unscaling by hand or in a fused step, and a limit that is
    multiplied by the scale.
    """
    for rank in run.ranks.values():
        faults = (_in_step(rank, step) for step in rank.steps)
        if fault := next(filter(None, faults), None):
            yield fault


def _in_step(rank: Rank, step: Step) -> Fault | None:
    uses = step.of_kind(Kind.CLIP) + [u.call for u in step.updates if not u.skipped]
    for use in uses if step.of_kind(Kind.SCALE_LOSS) else ():
        backward = step.last_before(use, Kind.BACKWARD)
        scaling = scaling_of(step, backward) if backward else None
        scale = (scaling.value(Role.LOSS_SCALE) if scaling else None) or 1
        if (
            backward is None
            or scale < 2
            or step.between(backward, use, Kind.UNSCALE, Kind.SCALER_STEP)
            or use.kind == Kind.SCALER_STEP
        ):
            continue
        if use.kind == Kind.CLIP and _clips_scaled(step, use, backward, scale):
            message = (
                "The gradients are clipped while they are still multiplied by the loss scale, "
                f"{scale:g}."
            )
            remedy = "Call scaler.unscale_(optimizer) before clipping."
        elif use.kind != Kind.CLIP and _applies_scaled(use, backward):
            message = (
                "The gradients are applied while they are still multiplied by the loss scale, "
                f"{scale:g}."
            )
            remedy = "Update by scaler.step(optimizer), and then call scaler.update()."
        else:
            continue
        first = next(
            each
            for each in rank.steps
            if each.of_kind(Kind.SCALE_LOSS) and any(e.stack == use.stack for e in each.events)
        )
        return Fault(
            step=first.number,
            ranks=[rank.number],
            message=message,
            sites=site(use) + site(scaling, "scales the loss"),
            remedy=remedy,
        )
    return None


def _clips_scaled(step: Step, clip: Event, backward: Event, scale: float) -> bool:
    limit, found = clip.details["limit"], clip.value(Role.GRADIENT_NORM)
    is_unscaled_later = any(each.seq > clip.seq for each in step.of_kind(Kind.SCALER_STEP))
    if not limit or limit >= scale / 16 > 1 or not is_unscaled_later:
        return False
    norm = math.hypot(*backward.column(Role.GRADIENT, "norm").values())
    return found is None or found > norm / math.sqrt(scale)


def _applies_scaled(update: Event, backward: Event) -> bool:
    made = backward.column(Role.GRADIENT, "hash")
    steps = [update, *update.descendants(Kind.OPTIMIZER_STEP)]
    applied = [
        (key, each.column(Role.APPLIED_GRADIENT, "hash")[key])
        for each in steps
        for key in list(each.nonzero(Role.APPLIED_GRADIENT))[:4]
    ]
    return bool(applied) and all(made.get(key) == value for key, value in applied)
