import math
from collections.abc import Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event, hashes_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.loss_scaling import ScaledUpdate, scaled_updates
from ranktrace._tracer.format.vocabulary import Kind, Role

_LARGEST_USUAL_LIMIT, _LARGE_SCALE = 10, 256


@rule(
    "gradients-still-scaled",
    Category.PRECISION,
    Severity.ERROR,
    needs=[needs.scaler],
    silence_needs=[needs.scale_values, needs.gradient_values],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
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
    if fault := next(_faults(rank), None):
        yield fault


def _faults(rank: Rank) -> Iterator[Fault]:
    updates = scaled_updates(rank)
    for each in updates:
        for clip in each.since_backward(Kind.CLIP):
            if _clips_scaled(each, clip):
                yield _fault(rank, each, clip, "clipped")
        if not each.update.uses_grad_scaler and _applies_scaled(each):
            yield _fault(rank, each, each.update.call, "applied")
    for first, second in pairwise(filter(_may_be_clipped_by_hand, updates)):
        sizes = [each.norm_applied * each.scale for each in (first, second)]
        if math.isclose(*sizes, rel_tol=1e-5) and first.norm_made != second.norm_made:
            yield _fault(rank, first, first.update.call, "clipped")


def _clips_scaled(each: ScaledUpdate, clip: Event) -> bool:
    limit, found = clip.details["limit"], clip.value(Role.GRADIENT_NORM)
    if not limit or _is_multiplied(limit, each.scale) or each.is_unscaled_before(clip):
        return False
    if any(call.seq < clip.seq for call in each.since_backward(Kind.UNSCALE)):
        # Another optimizer's gradients are unscaled, and the clipping may be only of those.
        return found is not None and math.isclose(found, each.norm_made, rel_tol=0.05)
    if found is None:
        return each.update.uses_grad_scaler
    return found > each.norm_made / math.sqrt(each.scale)


def _is_multiplied(limit: float, scale: float) -> bool:
    """People write round limits, and a scale is a power of two."""
    digits = [len(f"{value:.9e}".partition("e")[0].rstrip("0")) for value in (limit / scale, limit)]
    return limit >= scale / 16 > 1 or digits[0] < digits[1]


def _applies_scaled(each: ScaledUpdate) -> bool:
    made, applied = each.backward.hashes(Role.GRADIENT), hashes_of(each.update.applied)
    return each.norm_applied > 0 and all(made.get(key) == value for key, value in applied.items())


def _may_be_clipped_by_hand(each: ScaledUpdate) -> bool:
    """Shrunk to the size of a usual limit, and only then unscaled."""
    return (
        each.update.uses_grad_scaler
        and each.scale >= _LARGE_SCALE
        and not each.is_unscaled_before(each.update.call)
        and 0 < each.norm_applied * each.scale < min(_LARGEST_USUAL_LIMIT, each.norm_made / 2)
    )


def _fault(rank: Rank, each: ScaledUpdate, use: Event, verb: str) -> Fault:
    """Steps that overflowed hide the fault, so it dates from the line's first use."""
    first = next(
        step
        for step in rank.steps
        if step.of_kind(Kind.SCALE_LOSS) and any(e.stack == use.stack for e in step.events)
    )
    remedies = [] if verb == "applied" else ["Call scaler.unscale_(optimizer) before clipping."]
    if not each.update.uses_grad_scaler:
        remedies.append("Update by scaler.step(optimizer), and then call scaler.update().")
    return Fault(
        step=first.number,
        ranks=[rank.number],
        message=f"The gradients are {verb} while they are still multiplied by the loss scale, "
        f"{each.scale:g}.",
        sites=site(use) + site(each.update.call) + site(each.scaling, "scales the loss"),
        remedy=" ".join(remedies),
    )
