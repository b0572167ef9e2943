"""Finds the backward passes whose gradients came to nothing. Each ends a step."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.step_boundaries import DiscardedBackward, reaches_inputs
from ranktrace._tracer.format.vocabulary import Kind, Role

_MORE_THAN_ROUNDING = 0.02


def dropped_backwards(
    lookup: EventLookup, step_ends: Sequence[Event], updates: Sequence[Update]
) -> Iterator[Event]:
    """Backwards whose gradients nothing used, and that a new batch followed."""
    step_ends = sorted(step_ends, key=lambda event: event.last_seq)
    ends = [event.last_seq for event in step_ends]
    graphs = {g.stack: reaches_inputs(g.details["nodes"]) for g in lookup.between(Kind.GRAPH)}
    since = -1
    for backward, following in pairwise(lookup.between(Kind.BACKWARD)):
        index = bisect.bisect_left(ends, backward.seq)
        since = max(since, ends[index - 1]) if index else since
        was_used = index < len(ends) and ends[index] < following.seq
        if was_used or backward.inside(Kind.OPTIMIZER_STEP):
            continue
        if not _lost_its_gradients(backward, following, lookup):
            continue
        is_before_training = index == 0
        by_hand = step_ends[index] if index < len(ends) and not updates else None
        index = bisect.bisect_left(updates, backward.seq, key=lambda each: each.call.last_seq)
        update = updates[index] if index < len(updates) else None
        final = lookup.neighbour(Kind.BACKWARD, update.call.last_seq, -1) if update else by_hand
        has_loader = bool(lookup.between(Kind.BATCH, since, backward.seq))
        has_new_batch = bool(lookup.between(Kind.BATCH, backward.seq, following.seq))
        dropped = DiscardedBackward(
            is_like_applied=final.stack == backward.stack if final else None,
            reaches_inputs=graphs.get(backward.stack),
            stays_on_batch=has_loader and not has_new_batch,
            is_before_training=is_before_training,
        )
        if not dropped.may_end_a_step():
            continue
        is_put_to_use = (update and final) and (
            lookup.moves_weights(backward, following)
            or applies_extra_gradients(update, final, lookup)
        )
        if is_put_to_use and not backward.nonfinite(Role.GRADIENT):
            continue
        if not lookup.repeats_batch(backward):
            since = backward.last_seq
            yield backward


def applies_extra_gradients(update: Update, backward: Event, lookup: EventLookup) -> bool:
    """Whether an update applies more than its last backward left: gradients kept aside by hand."""
    after, before = backward.last_seq, update.call.last_seq
    clips = [clip.subject for clip in lookup.between(Kind.CLIP, after, before)]
    if "clip_grad_value_" in clips or lookup.between(Kind.COLLECTIVE, after, before):
        return False  # these turn a gradient too
    made = backward.tensors(Role.GRADIENT)
    applied = update.inner_steps[0].tensors(Role.APPLIED_GRADIENT) if update.inner_steps else {}
    fits = (
        fit_factor(sketch_of([tensor]), sketch_of([made[key]]))
        for key, tensor in applied.items()
        if key in made and made[key].layout == tensor.layout and made[key].hash != tensor.hash
    )
    return any(found and found.residual > _MORE_THAN_ROUNDING for found in fits)


def _lost_its_gradients(backward: Event, following: Event, lookup: EventLookup) -> bool:
    made, carried = (
        backward.readings_of(Role.GRADIENT),
        following.readings_of(Role.CARRIED_GRADIENT),
    )
    if {reading.rollup for reading in made} & {reading.rollup for reading in carried}:
        return False
    if not made or not following.readings:  # the recording was paused
        return False
    if not all(reading.has_detail for reading in made + carried):
        return not carried
    # These frameworks accumulate somewhere else than in `.grad`.
    if any(call.details.get("keeps_gradients") for call in backward.ancestors()):
        return False
    is_sharded = any(e.subject == "reduce_scatter" for e in backward.descendants(Kind.COLLECTIVE))
    if is_sharded and not lookup.between(Kind.ZERO_GRAD, backward.seq, following.seq):
        return False
    left, kept = (
        {key for key, tensor in event.tensors(role).items() if not tensor.is_zero}
        for event, role in ((backward, Role.GRADIENT), (following, Role.CARRIED_GRADIENT))
    )
    return bool(left) and not left & kept
