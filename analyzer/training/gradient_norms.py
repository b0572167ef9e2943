"""The L2 norm of an update's gradient before clipping, without the loss scale.

However a program clips, it does so between the last backward and the update, and the trace has the
gradients at both. A recorded call of a clipping function adds the norm that it found.
"""

import math
from collections.abc import Sequence

from ranktrace._analyzer.trace.events import Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.loss_scaling import loss_scale_of
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_HALF_PRECISION_ROUNDING, _SINGLE_PRECISION_ROUNDING = 0.02, 3e-7


def norm_before_clipping(
    rank: Rank, step: Step, updates: Sequence[Update], backward: Event | None
) -> float | None:
    """`updates` count as one, and `backward` is the last whose gradient they apply."""
    start = backward.last_seq if backward else -1
    end = updates[-1].call.last_seq if updates else math.inf
    calls = [event for event in step.events if start < event.seq < end]
    scale = loss_scale_of(rank.steps[backward.step], backward) if backward else 1.0
    clips = [call for call in calls if call.kind in (Kind.CLIP, Kind.FRAMEWORK_CLIP)]
    reported = _reported_norm(updates, calls, clips, scale)

    keys = keys_of([digest for update in updates for digest in update.applied], "keys")
    made = _norm_after_backward(rank, backward, keys, calls) if backward else None
    if made is not None:
        made /= scale
    applied = applied_norm(updates)
    if applied is None:  # the update was skipped or made by hand, or its detail was dropped
        if reported is None or (updates and _shares_gradients(step, updates)):
            return made
        return reported
    if _is_still_scaled(updates, calls, end):  # a fused optimizer unscales by itself
        applied /= scale

    norm = _undo_clipping(applied, made, clips)
    if reported is None:
        return norm
    if math.isclose(reported, norm, rel_tol=_HALF_PRECISION_ROUNDING):
        return reported
    # The call may have measured the shards or stages of all ranks, of which this one holds a part.
    if rank.world_size > 1 and reported > norm and not _shares_gradients(step, updates):
        return reported
    return norm


def applied_norm(updates: Sequence[Update]) -> float | None:
    norms = [norm for update in updates if (norm := update.gradient_norm) is not None]
    if any(map(math.isnan, norms)):
        return math.nan
    return math.hypot(*norms) if norms else None


def norm_found_by(clip: Event) -> float | None:
    """Of whichever order the call asked for. None for a DTensor that each rank holds a term of."""
    if any(digest.contents.has_shards for digest in clip.digests(Role.GRADIENT_NORM)):
        return None
    norm = clip.details.get("norm")
    return float(norm) if isinstance(norm, int | float) else clip.value(Role.GRADIENT_NORM)


def _undo_clipping(applied: float, made: float | None, clips: list[Event]) -> float:
    """Both what backward made and what the clipping may have divided by are upper bounds."""
    if math.isnan(applied) or (made is not None and math.isnan(made)):
        return math.nan
    factor = _largest_factor(clips)
    if factor is not None:
        bound = applied * factor
        return bound if made is None else max(applied, min(made, bound))
    if made is None or made <= applied or _is_divided_by_a_count(made, applied):
        return applied
    return made


def _largest_factor(clips: list[Event]) -> float | None:
    """By which the calls together may have shrunk a gradient. None if that is unknown."""
    factor = 1.0
    for clip in clips:
        norm, limit = norm_found_by(clip), clip.details.get("limit")
        if norm is None or not limit:
            return None
        factor *= max(1.0, (norm + 1e-6) / limit)  # as in torch
    return factor if clips else None


def _is_divided_by_a_count(made: float, applied: float) -> bool:
    """Such as of micro-batches, tokens or ranks. Clipping does not divide by a whole number."""
    if not applied or not math.isfinite(ratio := made / applied):
        return False
    return math.isclose(ratio, round(ratio), rel_tol=_SINGLE_PRECISION_ROUNDING)


def _reported_norm(
    updates: Sequence[Update], calls: list[Event], clips: list[Event], scale: float
) -> float | None:
    """The L2 norm that the clipping found, if there is one such figure."""
    norms = []
    for clip in clips:
        norm = norm_found_by(clip)
        if norm is None or "norm_type" in clip.details:
            return None
        norms.append(norm / scale if _is_still_scaled(updates, calls, clip.seq) else norm)
    # Several calls agree if all but the last only measure, and otherwise clip separate groups.
    if norms and all(math.isclose(norm, norms[0], rel_tol=1e-4) for norm in norms[1:]):
        return norms[0]
    return None


def _is_still_scaled(updates: Sequence[Update], calls: list[Event], at: float) -> bool:
    if not any(update.uses_grad_scaler for update in updates):
        return False
    optimizers = {name for update in updates for name in update.optimizers}
    return not any(
        call.kind == Kind.UNSCALE and call.seq < at and call.details["optimizer"] in optimizers
        for call in calls
    )


def _shares_gradients(step: Step, updates: Sequence[Update]) -> bool:
    """Whether another optimizer steps after the same backward, so that a clip may be for both."""
    backward = step.last_before(updates[0].call, Kind.BACKWARD)
    own = {update.call for update in updates}
    others = (update.call for update in step.updates if update.call not in own)
    return any(step.last_before(call, Kind.BACKWARD) is backward for call in others)


def _norm_after_backward(
    rank: Rank, backward: Event, keys: frozenset[TensorKey], calls: list[Event]
) -> float | None:
    """Of the gradients in `keys`, or without keys of all, once the ranks have averaged them."""
    digests = backward.digests(Role.GRADIENT)
    present = keys_of(digests, "keys")
    wanted = present & keys if keys else present
    if not wanted:
        return None
    if wanted & keys_of(digests, "nonfinite"):
        return math.nan
    if wanted == present:
        norm = _joint_norm(digests)
    else:
        norms = backward.column(Role.GRADIENT, "norm")
        norm = math.hypot(*(value for key, value in norms.items() if key in wanted))
    return norm * _effect_of_averaging(rank, digests, calls)


def _effect_of_averaging(rank: Rank, gradients: list[Digest], calls: list[Event]) -> float:
    """The factor by which an all-reduce of the gradients after backward changes their norm."""
    reductions = [c for c in calls if c.kind == Kind.COLLECTIVE and c.subject == "all_reduce"]
    if not reductions:
        return 1.0
    sizes = [math.prod(each["shape"]) for digest in gradients for each in digest.contents.layouts]
    hashes = {value for digest in gradients for value in digest.hashes.tolist()}
    sent, received, elements = 0.0, 0.0, 0
    for call in reductions:
        size = call.details.get("elements", 0)
        if size == 1:  # mostly a metric, but it may be the gradient of one output's bias
            is_gradient = not hashes.isdisjoint(call.hashes(Role.SENT).values())
        else:
            is_gradient = size in sizes or size > max(sizes)  # or a bucket of them
        if is_gradient:
            ranks = len(rank.group_of(call)) if call.details.get("op") == "sum" else 1
            sent = math.hypot(sent, _joint_norm(call.digests(Role.SENT)))
            received = math.hypot(received, _joint_norm(call.digests(Role.RECEIVED)) / (ranks or 1))
            elements += size
    return received / sent if sent and 2 * elements > sum(sizes) else 1.0


def _joint_norm(digests: list[Digest]) -> float:
    return math.hypot(*(digest.norm for digest in digests))
