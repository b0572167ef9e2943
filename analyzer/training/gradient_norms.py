"""Works out the L2 norm of an update's gradient before clipping, without the loss scale.

However a program clips, it does so between the last backward and the update, and the trace has the
gradients at both. A recorded call of a clipping function adds the norm that it found. These three
figures are reconciled here, for `step_metrics.py`.
"""

import math
from collections.abc import Sequence

from ranktrace._analyzer.trace.events import (
    BackwardEvent,
    ClipEvent,
    CollectiveEvent,
    Event,
    is_kind,
    keys_of,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.applied_backwards import applied_digests, optimizers_of
from ranktrace._analyzer.training.loss_scaling import loss_scale_of
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.vocabulary import Kind, Role

# A clipping function may compute its norm in 16 bits, and still mean the same gradients.
_HALF_PRECISION_TOLERANCE = 0.02
# A few roundings of float32, which is all that dividing a gradient by a count adds.
_SINGLE_PRECISION_TOLERANCE = 3e-7
# Two calls that measure the same gradients differ at most by the order of their sums.
_SAME_NORM_TOLERANCE = 1e-4
# What `clip_grad_norm_` adds to the norm before it divides.
_TORCH_CLIP_EPSILON = 1e-6


def norm_before_clipping(
    rank: Rank, step: Step, updates: Sequence[Update], backward: BackwardEvent | None
) -> float | None:
    """Return the norm before clipping of the gradient that `updates` apply together.

    `backward` is the last pass whose gradient they apply. The result is None if it is unknown.
    """
    start = backward.last_seq if backward else -1
    end = updates[-1].call.last_seq if updates else math.inf
    calls = [event for event in step.events if start < event.seq < end]
    clips = [call for call in calls if call.kind in (Kind.CLIP, Kind.FRAMEWORK_CLIP)]
    scale = loss_scale_of(rank.steps[backward.step], backward) if backward else 1.0

    reported = _norm_reported_by_clips(updates, calls, clips, scale)
    made = _norm_after_backward(rank, backward, updates, calls) if backward else None
    if made is not None:
        made /= scale
    applied = applied_norm(updates)
    if applied is None:  # the update was skipped or made by hand, or its detail was dropped
        if reported is None or (updates and _shares_backward(step, updates)):
            return made
        return reported
    if _is_still_scaled(updates, calls, end):  # a fused optimizer unscales by itself
        applied /= scale

    norm = _undo_clipping(applied, made, clips)
    if reported is None:
        return norm
    if math.isclose(reported, norm, rel_tol=_HALF_PRECISION_TOLERANCE):
        return reported
    # The call may have measured the shards or stages of all ranks, of which this one holds a part.
    if rank.world_size > 1 and reported > norm and not _shares_backward(step, updates):
        return reported
    return norm


def applied_norm(updates: Sequence[Update]) -> float | None:
    """Return the joint norm of the gradients that some updates apply, or None if it is unknown."""
    norms = []
    for update in updates:
        norm = update.gradient_norm
        if norm is not None:
            norms.append(norm)
    if any(map(math.isnan, norms)):
        return math.nan
    return math.hypot(*norms) if norms else None


def norm_found_by(clip: ClipEvent) -> float | None:
    """Return the norm that a clipping call computed, of whichever order it asked for.

    The result is None for a DTensor of which each rank holds only a term.
    """
    if any(digest.contents.has_shards for digest in clip.digests(Role.GRADIENT_NORM)):
        return None
    norm = clip.details.get("norm")
    return float(norm) if isinstance(norm, int | float) else clip.value(Role.GRADIENT_NORM)


def _undo_clipping(applied: float, made: float | None, clips: list[ClipEvent]) -> float:
    """Estimate the norm before clipping from the norm that was applied.

    There are two upper bounds: what backward made, and the applied norm times the most that the
    clipping calls can have divided by.
    """
    if math.isnan(applied) or (made is not None and math.isnan(made)):
        return math.nan
    factor = _largest_clip_factor(clips)
    if factor is not None:
        bound = applied * factor
        return bound if made is None else max(applied, min(made, bound))
    if made is None or made <= applied or _is_divided_by_a_count(made, applied):
        return applied
    return made


def _largest_clip_factor(clips: list[ClipEvent]) -> float | None:
    """Return the most by which some calls together can have shrunk a gradient, if that is known."""
    if not clips:
        return None
    factor = 1.0
    for clip in clips:
        norm = norm_found_by(clip)
        limit = clip.details.get("limit")
        if norm is None or not limit:
            return None
        factor *= max(1.0, (norm + _TORCH_CLIP_EPSILON) / limit)
    return factor


def _is_divided_by_a_count(made: float, applied: float) -> bool:
    """Return whether a gradient was divided by a whole number, which clipping does not do.

    The number may count micro-batches, tokens or ranks.
    """
    if not applied:
        return False
    ratio = made / applied
    if not math.isfinite(ratio):
        return False
    return math.isclose(ratio, round(ratio), rel_tol=_SINGLE_PRECISION_TOLERANCE)


def _norm_reported_by_clips(
    updates: Sequence[Update], calls: list[Event], clips: list[ClipEvent], scale: float
) -> float | None:
    """Return the unscaled L2 norm that the clipping calls found, if they agree on one."""
    norms = []
    for clip in clips:
        norm = norm_found_by(clip)
        if norm is None or "norm_type" in clip.details:
            return None
        norms.append(norm / scale if _is_still_scaled(updates, calls, clip.seq) else norm)
    if not norms:
        return None
    # Several calls agree if all but the last only measure, and otherwise clip separate groups.
    first, *others = norms
    agree = all(math.isclose(norm, first, rel_tol=_SAME_NORM_TOLERANCE) for norm in others)
    return first if agree else None


def _is_still_scaled(updates: Sequence[Update], calls: list[Event], seq: float) -> bool:
    """Return whether a `GradScaler` has yet to unscale the gradients at a sequence number."""
    if not any(update.uses_grad_scaler for update in updates):
        return False
    optimizers = optimizers_of(updates)
    for call in calls:
        if call.seq >= seq:
            break
        if is_kind(call, Kind.UNSCALE) and call.details["optimizer"] in optimizers:
            return False
    return True


def _shares_backward(step: Step, updates: Sequence[Update]) -> bool:
    """Return whether another optimizer steps after the same backward, so a clip may be for both."""
    backward = step.last_before(updates[0].call, Kind.BACKWARD)
    own_calls = {update.call for update in updates}
    for other in step.updates:
        if other.call not in own_calls and step.last_before(other.call, Kind.BACKWARD) is backward:
            return True
    return False


def _norm_after_backward(
    rank: Rank, backward: BackwardEvent, updates: Sequence[Update], calls: list[Event]
) -> float | None:
    """Return the norm of the updates' gradients as backward left them and the ranks averaged them.

    If the updates show no gradients, it is the norm of all gradients.
    """
    applied = keys_of(applied_digests(updates), "keys")
    digests = backward.digests(Role.GRADIENT)
    present = keys_of(digests, "keys")
    wanted = present & applied if applied else present
    if not wanted:
        return None
    if wanted & keys_of(digests, "nonfinite"):
        return math.nan
    if wanted == present:
        norm = _joint_norm(digests)
    else:
        norms = backward.column(Role.GRADIENT, "norm")
        norm = math.hypot(*(value for key, value in norms.items() if key in wanted))
    return norm * _averaging_factor(rank, digests, calls)


def _averaging_factor(rank: Rank, gradients: list[Digest], calls: list[Event]) -> float:
    """Return the factor by which all-reduces of the gradients after backward change their norm."""
    collectives = [call for call in calls if is_kind(call, Kind.COLLECTIVE)]
    all_reduces = [call for call in collectives if call.subject == "all_reduce"]
    if not all_reduces:
        return 1.0
    sizes = []
    hashes: set[int] = set()
    for digest in gradients:
        sizes += [math.prod(layout["shape"]) for layout in digest.contents.layouts]
        hashes.update(digest.hashes.tolist())

    sent_norm = 0.0
    averaged_norm = 0.0
    reduced_elements = 0
    for call in all_reduces:
        if not _reduces_gradients(call, sizes, hashes):
            continue
        received_norm = _joint_norm(call.digests(Role.RECEIVED))
        if call.details.get("op") == "sum":
            received_norm /= len(rank.group_of(call)) or 1
        sent_norm = math.hypot(sent_norm, _joint_norm(call.digests(Role.SENT)))
        averaged_norm = math.hypot(averaged_norm, received_norm)
        reduced_elements += call.details.get("elements", 0)
    covers_most_gradients = 2 * reduced_elements > sum(sizes)
    return averaged_norm / sent_norm if sent_norm and covers_most_gradients else 1.0


def _reduces_gradients(all_reduce: CollectiveEvent, sizes: list[int], hashes: set[int]) -> bool:
    """Return whether a payload looks like a gradient of these sizes and hashes, or a bucket."""
    size = all_reduce.details.get("elements", 0)
    if size == 1:  # mostly a metric, but it may be the gradient of one output's bias
        return not hashes.isdisjoint(all_reduce.hashes(Role.SENT).values())
    return size in sizes or size > max(sizes)


def _joint_norm(digests: list[Digest]) -> float:
    return math.hypot(*(digest.norm for digest in digests))
