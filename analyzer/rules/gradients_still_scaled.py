"""Finds gradients that are clipped or applied while they still carry a `GradScaler`'s scale."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.cuda_graphs import is_hidden_by_graph
from ranktrace._analyzer.trace.events import ClipEvent, Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.loss_scaling import ScaledUpdate, scaled_updates
from ranktrace._tracer.format.vocabulary import Kind, Role

# Limits for clipping are rarely above this.
_LARGEST_USUAL_LIMIT = 10
# Clipping by hand is inferred only from this scale on, where scaled and plain norms lie far apart.
_LARGE_SCALE = 256
# A limit of at least the scale over this is too large to be meant for plain gradients.
_SCALE_OVER_MULTIPLIED_LIMIT = 16
# A clip that finds the backward's norm, within this loose bound, saw the same gradients.
_SAME_NORM_TOLERANCE = 0.05
# Gradients that were clipped to one limit have the same norm, to within float32 rounding.
_SAME_LIMIT_TOLERANCE = 1e-5


class _ScaledUse(NamedTuple):
    scaled: ScaledUpdate
    call: Event
    verb: Literal["clipped", "applied"]


@rule(
    "gradients-still-scaled",
    Category.PRECISION,
    Severity.ERROR,
    needs=[needs.scaler],
    silence_needs=[needs.scale_values, needs.gradient_values],
    also_reads=[Probe.CLIPPING],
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
    if use := _first_recorded_use(rank) or _first_clip_by_hand(rank):
        yield Fault(
            step=_first_step_with_line(rank, use.call),
            ranks=[rank.number],
            message=f"The gradients are {use.verb} while they are still multiplied by the loss "
            f"scale, {use.scaled.scale:g}.",
            sites=site(use.call)
            + site(use.scaled.update.call)
            + site(use.scaled.scale_call, "scales the loss"),
            remedy=_remedy(use),
        )


def _first_recorded_use(rank: Rank) -> _ScaledUse | None:
    for scaled in scaled_updates(rank):
        gradients = scaled.gradients
        for clip in gradients.clips:
            if _clips_scaled_gradients(scaled, clip):
                return _ScaledUse(scaled, clip, "clipped")
        if scaled.update.uses_grad_scaler:
            continue
        if gradients.applied_norm > 0 and gradients.is_applied_as_made:
            return _ScaledUse(scaled, scaled.update.call, "applied")
    return None


def _clips_scaled_gradients(scaled: ScaledUpdate, clip: ClipEvent) -> bool:
    gradients = scaled.gradients
    limit = clip.details["limit"]
    if not limit or _is_multiplied(limit, scaled.scale) or gradients.is_unscaled_before(clip):
        return False
    found = clip.value(Role.GRADIENT_NORM)
    if any(call.seq < clip.seq for call in gradients.unscale_calls):
        # Another optimizer's gradients are unscaled, and the clipping may be only of those.
        if found is None:
            return False
        return math.isclose(found, gradients.norm_after_backward, rel_tol=_SAME_NORM_TOLERANCE)
    backward = gradients.last_backward
    is_unread = is_hidden_by_graph(backward, Role.GRADIENT) or backward.was_in_flight(Role.GRADIENT)
    if found is None or is_unread:
        return scaled.update.uses_grad_scaler
    # The program may have unscaled by hand. The root lies midway between scaled and unscaled.
    return found > gradients.norm_after_backward / math.sqrt(scaled.scale)


def _is_multiplied(limit: float, scale: float) -> bool:
    """Return whether the program has multiplied its limit by the loss scale."""
    if limit >= scale / _SCALE_OVER_MULTIPLIED_LIMIT > 1:
        return True
    # People write round limits, and a scale is a power of two, so the product has more digits.
    return _mantissa_length(limit / scale) < _mantissa_length(limit)


def _mantissa_length(value: float) -> int:
    mantissa, _, _ = f"{value:.9e}".partition("e")
    return len(mantissa.rstrip("0"))


def _first_clip_by_hand(rank: Rank) -> _ScaledUse | None:
    """Find two updates in a row whose different gradients had one norm before unscaling."""
    shrunk = filter(_is_shrunk_while_scaled, scaled_updates(rank))
    for first, second in pairwise(shrunk):
        norms = (_norm_before_unscaling(first), _norm_before_unscaling(second))
        if not math.isclose(*norms, rel_tol=_SAME_LIMIT_TOLERANCE):
            continue
        if first.gradients.norm_after_backward != second.gradients.norm_after_backward:
            return _ScaledUse(first, first.update.call, "clipped")
    return None


def _is_shrunk_while_scaled(scaled: ScaledUpdate) -> bool:
    """Return whether gradients were at least halved, to a usual limit, and only then unscaled."""
    if not scaled.update.uses_grad_scaler or scaled.scale < _LARGE_SCALE:
        return False
    if scaled.gradients.is_unscaled_before(scaled.update.call):
        return False
    norm = _norm_before_unscaling(scaled)
    return norm > 0 and norm < min(_LARGEST_USUAL_LIMIT, scaled.gradients.norm_after_backward / 2)


def _norm_before_unscaling(scaled: ScaledUpdate) -> float:
    return scaled.gradients.applied_norm * scaled.scale


def _first_step_with_line(rank: Rank, call: Event) -> int:
    """Return the first scaled step that ran a call's line. Steps that overflow hide the fault."""
    for step in rank.steps:
        if step.of_kind(Kind.SCALE_LOSS) and any(e.stack == call.stack for e in step.events):
            return step.number
    return call.step


def _remedy(use: _ScaledUse) -> str:
    remedies = []
    if use.verb == "clipped":
        remedies.append("Call scaler.unscale_(optimizer) before clipping.")
    if not use.scaled.update.uses_grad_scaler:
        remedies.append("Update by scaler.step(optimizer), and then call scaler.update().")
    return " ".join(remedies)
