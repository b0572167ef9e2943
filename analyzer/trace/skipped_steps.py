"""Finds the backward passes whose gradients were discarded. Each of them ends a skipped step.

A program skips a step when it clears the gradients without an update, as after a NaN. But it also
clears gradients that it has used in another way, as SAM and gradient surgery do. Those passes are
part of a larger step.
"""

import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.events import Event, gradient_role, is_kind
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.reading.reader import ReadingSlot
from ranktrace._tracer.format.step_boundaries import UnappliedBackward, reaches_inputs
from ranktrace._tracer.format.vocabulary import Kind, Role

# Scaling or clipping by norm leaves an applied gradient a multiple of the computed one, but for
# rounding. If a larger share of its norm points elsewhere, something else was added.
_LARGEST_ROUNDING_RESIDUAL = 0.02


def discarded_backwards(
    lookup: EventLookup, step_ends: Sequence[Event], updates: Sequence[Update]
) -> Iterator[Event]:
    """Yield the backward passes whose gradients nothing used, and that a new batch followed.

    `step_ends` are the calls that are already known to end a step.
    """
    step_ends = sorted(step_ends, key=lambda event: event.last_seq)
    end_seqs = [event.last_seq for event in step_ends]
    reaches_inputs_at = {
        graph.stack: reaches_inputs(graph.details["nodes"]) for graph in lookup.between(Kind.GRAPH)
    }
    step_start = -1
    for backward, following in pairwise(lookup.between(Kind.BACKWARD)):
        steps_before = bisect.bisect_left(end_seqs, backward.seq)
        if steps_before:
            step_start = max(step_start, end_seqs[steps_before - 1])
        next_end = step_ends[steps_before] if steps_before < len(step_ends) else None
        was_applied = next_end is not None and next_end.last_seq < following.seq
        if was_applied or backward.inside(Kind.OPTIMIZER_STEP):
            continue
        if not _lost_its_gradients(backward, following, lookup):
            continue

        # The next backward pass whose gradients are applied. By hand, that pass ends its step.
        update = _next_update(updates, backward)
        applied = None if updates else next_end
        if update:
            applied = lookup.neighbour(Kind.BACKWARD, update.call.last_seq, -1)
        has_loader = bool(lookup.between(Kind.BATCH, step_start, backward.seq))
        has_new_batch = bool(lookup.between(Kind.BATCH, backward.seq, following.seq))
        discarded = UnappliedBackward(
            is_like_applied=applied.stack == backward.stack if applied else None,
            reaches_inputs=reaches_inputs_at.get(backward.stack),
            stays_on_batch=has_loader and not has_new_batch,
            is_before_training=steps_before == 0,
        )
        if not discarded.may_end_a_step():
            continue
        if update and applied and _was_used_otherwise(backward, following, update, applied, lookup):
            continue
        if not lookup.repeats_batch(backward):
            step_start = backward.last_seq
            yield backward


def applies_extra_gradients(update: Update, backward: Event, lookup: EventLookup) -> bool:
    """Return whether an update applies more than its last backward pass left.

    That happens when the program has kept gradients aside by hand, and adds them back.
    """
    after = backward.last_seq
    before = update.call.last_seq
    clips = [clip.subject for clip in lookup.between(Kind.CLIP, after, before)]
    if "clip_grad_value_" in clips or lookup.between(Kind.COLLECTIVE, after, before):
        return False  # these change a gradient's direction too
    if not update.inner_steps:
        return False
    computed = backward.tensors(Role.GRADIENT)
    for key, applied in update.inner_steps[0].tensors(Role.APPLIED_GRADIENT).items():
        original = computed.get(key)
        if original is None or original.layout != applied.layout or original.hash == applied.hash:
            continue
        fit = fit_factor(sketch_of([applied]), sketch_of([original]))
        if fit and fit.residual > _LARGEST_ROUNDING_RESIDUAL:
            return True
    return False


def _next_update(updates: Sequence[Update], backward: Event) -> Update | None:
    index = bisect.bisect_left(updates, backward.seq, key=lambda update: update.call.last_seq)
    return updates[index] if index < len(updates) else None


def _lost_its_gradients(backward: Event, following: Event, lookup: EventLookup) -> bool:
    """Return whether none of a pass's gradients is still in `.grad` when the next pass begins."""
    # Two threads may be in backward at once.
    if backward.spans(following) or following.was_in_flight(Role.CARRIED_GRADIENT):
        return False
    role = gradient_role(backward)
    computed = backward.readings_of(role)
    carried = following.readings_of(Role.CARRIED_GRADIENT)
    if {reading.rollup for reading in computed} & {reading.rollup for reading in carried}:
        return False
    if not computed or not following.readings:  # the recording was paused
        return False
    if not all(reading.has_detail for reading in computed + carried):
        return not carried
    if _accumulates_elsewhere(backward, following, lookup):
        return False
    left = _nonzero_tensors(backward, role)
    return bool(left) and not left & _nonzero_tensors(following, Role.CARRIED_GRADIENT)


def _accumulates_elsewhere(backward: Event, following: Event, lookup: EventLookup) -> bool:
    """Return whether a framework keeps the gradients somewhere else than in `.grad`."""
    for call in backward.ancestors():
        if is_kind(call, Kind.FRAMEWORK_BACKWARD) and call.details.get("keeps_gradients"):
            return True
    collectives = backward.descendants(Kind.COLLECTIVE)
    is_sharded = any(collective.subject == "reduce_scatter" for collective in collectives)
    return is_sharded and not lookup.between(Kind.ZERO_GRAD, backward.seq, following.seq)


def _nonzero_tensors(event: Event, role: Role) -> set[TensorKey]:
    """Unlike `Event.nonzero`, this counts a tensor that is all NaN."""
    return {key for key, tensor in event.tensors(role).items() if not tensor.is_zero}


def _was_used_otherwise(
    backward: Event, following: Event, update: Update, applied: Event, lookup: EventLookup
) -> bool:
    """Return whether finite gradients moved the weights by hand, or were added back later."""
    was_used = _moves_weights(backward, following, lookup) or applies_extra_gradients(
        update, applied, lookup
    )
    return was_used and not backward.nonfinite(gradient_role(backward))


def _moves_weights(backward: Event, following: Event, lookup: EventLookup) -> bool:
    """Return whether the models that got gradients have changed by the next pass, as in SAM."""
    models = {reading.owner for reading in backward.readings_of(gradient_role(backward))}

    def weights_between(start: int, stop: int) -> dict[ReadingSlot, int]:
        weights = {}
        for forward in lookup.between(Kind.FORWARD, start, stop):
            for reading in forward.readings_of(Role.WEIGHT):
                if reading.owner in models:
                    weights[reading.slot] = reading.rollup
        return weights

    previous = lookup.neighbour(Kind.BACKWARD, backward.seq, -1)
    before = weights_between(previous.seq if previous else -1, backward.seq)
    after = weights_between(backward.seq, following.seq)
    return any(before.get(slot, rollup) != rollup for slot, rollup in after.items())
