"""Finds gradients that are clipped, unscaled, rescaled or partly cleared while they accumulate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.trace.events import Event, between, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.training.accumulation import AccumulationGap, accumulation_gaps
from ranktrace._analyzer.training.gradient_history import limits_gradients
from ranktrace._analyzer.training.loss_scaling import scale_call_of
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_Tensors = dict[TensorKey, RecordedTensor]

# With no call to point at, a change must recur in this many updates to be more than a guard.
_MIN_UPDATES = 2
# Reading tensors is slow, so only this many changes without a call are looked into.
_MAX_GAPS_READ = 48
# The share of a rescaled gradient that rounding to 16 bits may turn in another direction.
_MAX_RESIDUAL = 0.02
# Two factors or norms that one line of the program produced differ only by rounding.
_SAME_TOLERANCE = 2e-3

_ONCE = "once for each update, after the last backward."
_UNEQUAL_WEIGHT = "As a result the last micro-batch counts for more than the earlier ones."


@rule(
    "accumulated-gradient-altered",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
    silence_needs=[needs.gradient_values],
    explained_by=["clip-before-backward", "gradients-discarded", "async-collective-not-awaited"],
    also_reads=[Probe.CLIPPING, Probe.SCALER, Probe.COLLECTIVES],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A gradient is changed between the backward passes that accumulate it.

    **Why it matters.** The update is no longer that of the large batch. What is clipped, divided or
    summed over the ranks after every micro-batch is done to the first one again and again. What
    is cleared learns only from the last.

    ```python
    for micro_batch in batch:
        model(micro_batch).backward()
        clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    ```

    **Fix.** Unscale, clip and rescale once for each update, after the last backward. With
    Accelerate, do so under `if accelerator.sync_gradients:`.

    **Not reported.** Gradients that are cleared and kept aside, as for per-sample clipping or
    gradient surgery, a running mean, an average over the ranks, masks, and a change between the
    passes of two different losses. Clipping that has not yet reached its limit is `info`.
    """
    harmless_so_far = None
    first_by_hand: dict[object, Fault] = {}  # by line
    updates_by_hand: dict[object, set[Event]] = {}
    gaps_read = 0
    for gap in accumulation_gaps(rank):
        fault = _unscaled(gap) or _clipped(gap)
        if fault and gap.altered:
            yield fault
            return
        harmless_so_far = harmless_so_far or fault
        if not (gap.altered or gap.erased) or gaps_read == _MAX_GAPS_READ:
            continue
        gaps_read += 1
        if fault := _summed_over_ranks(gap) or _rescaled_by_hand(gap) or _partly_cleared(gap):
            place = (gap.earlier.stack, fault.remedy)
            first_by_hand.setdefault(place, fault)
            updates_by_hand.setdefault(place, set()).add(gap.update.call)
            if len(updates_by_hand[place]) == _MIN_UPDATES:
                yield first_by_hand[place]
                return
    if harmless_so_far:
        consequence = "No gradient has been large enough for that to matter yet."
        yield replace(harmless_so_far, consequence=consequence, severity=Severity.INFO)


def _unscaled(gap: AccumulationGap) -> Fault | None:
    if not gap.altered or not scale_call_of(gap.rank.steps[gap.later.step], gap.later):
        return None
    for call in gap.calls(Kind.UNSCALE):
        if call.details["optimizer"] in gap.update.optimizers:
            what = "The gradients are unscaled, and then the next backward adds scaled ones to them"
            return _fault(gap, what, site(call), f"Call unscale_() {_ONCE}")
    return None


def _clipped(gap: AccumulationGap) -> Fault | None:
    """Judge a clipping call inside the loop over micro-batches."""
    if gap.erased:
        return None
    # A clip that changes none of these gradients may be for another optimizer's.
    if not gap.altered and gap.calls(Kind.OPTIMIZER_STEP):
        return None
    for kind in (Kind.CLIP, Kind.FRAMEWORK_CLIP):
        final_lines = {clip.stack for clip in gap.calls_after_last(kind)}
        for clip in filter(limits_gradients, gap.calls(kind)):
            if gap.earlier.stack == gap.later.stack or clip.stack in final_lines:
                what = "The gradients are clipped before all micro-batches have been added up"
                return _fault(gap, what, site(clip), f"Clip {_ONCE}")
    return None


def _summed_over_ranks(gap: AccumulationGap) -> Fault | None:
    """Find a partial sum that is added up over the ranks, not divided, and added up again."""
    carried = gap.later.hashes(Role.CARRIED_GRADIENT)
    altered_hashes = {carried[key] for key in gap.altered}
    final_lines = {call.stack for call in gap.calls_after_last(Kind.COLLECTIVE)}
    for call in gap.calls(Kind.COLLECTIVE):
        is_sum = call.subject == "all_reduce" and call.details.get("op") == "sum"
        if not is_sum or call.stack not in final_lines:
            continue
        if not altered_hashes.isdisjoint(call.hashes(Role.RECEIVED).values()):
            what = "The gradients are summed over the ranks after every micro-batch"
            fault = _fault(gap, what, site(call), f"Reduce them {_ONCE}")
            return replace(fault, consequence="As a result earlier ones are counted several times.")
    return None


def _rescaled_by_hand(gap: AccumulationGap) -> Fault | None:
    """Find a change that is made between two passes, and in the same way after the last."""
    if not gap.altered or gap.calls(Kind.COLLECTIVE):
        return None
    left = gap.earlier.tensors(Role.GRADIENT)
    carried = gap.later.tensors(Role.CARRIED_GRADIENT)
    final = gap.last.tensors(Role.GRADIENT)
    applied = gap.update.inner_steps[0].tensors(Role.APPLIED_GRADIENT)
    keys = _comparable(gap.altered, left, carried, final, applied)
    if not keys:
        return None
    factor = _factor(keys, carried, left)
    final_factor = _factor(keys, applied, final)
    if factor and final_factor and _is_same(factor, final_factor):
        # A hook may sum over the ranks inside backward, which leaves the division to the loop.
        if _is_same(factor, 1) or _is_same(factor * gap.rank.world_size, 1):
            return None
        what = f"The gradients are multiplied by {factor:.3g} after every micro-batch"
        return _fault(gap, what, [], f"Divide the loss instead, or rescale them {_ONCE}")
    if _is_limited(keys, left, carried, applied):
        what = "The gradients are cut down to one size after every micro-batch"
        return _fault(gap, what, [], f"Clip or normalise them {_ONCE}")
    return None


def _is_limited(
    keys: list[TensorKey], left: _Tensors, carried: _Tensors, applied: _Tensors
) -> bool:
    """Return whether a change gave gradients the very norm or peak that the update applies."""

    def joint_norm(tensors: _Tensors) -> float:
        return math.hypot(*(tensors[key].norm for key in keys))

    def peak(tensors: _Tensors) -> float:
        return max(float(tensors[key].fingerprint["max_abs"]) for key in keys)

    for size in (joint_norm, peak):
        if _is_same(size(carried), size(applied)) and not _is_same(size(carried), size(left)):
            return True
    return False


def _partly_cleared(gap: AccumulationGap) -> Fault | None:
    """Find gradients that are erased between two passes of one line, while others add up."""
    if not gap.erased or gap.earlier.stack != gap.later.stack or _is_managed_elsewhere(gap):
        return None
    kept = gap.later.nonzero(Role.CARRIED_GRADIENT)
    before = gap.later.hashes(Role.CARRIED_GRADIENT)
    after = gap.later.hashes(Role.GRADIENT)
    if all(before[key] == after.get(key) for key in kept):
        return None  # these are only left over from another loss
    final = gap.last.tensors(Role.GRADIENT)
    applied = gap.update.inner_steps[0].tensors(Role.APPLIED_GRADIENT)
    keys = _comparable(gap.erased, final, applied)
    if not keys or _factor(keys, applied, final) is None:
        return None  # the program kept them aside, and has added them back
    names = names_of(keys)
    what = (
        f"The gradients of {some_of(names)} are cleared between micro-batches, while others add up"
    )
    clears = site_of_first(gap.calls(Kind.ZERO_GRAD), "clears them")
    fault = _fault(gap, what, clears, "Clear all gradients once for each update, right after it.")
    consequence = "As a result these parameters learn only from the last micro-batch."
    return replace(fault, tensors=names, consequence=consequence)


def _is_managed_elsewhere(gap: AccumulationGap) -> bool:
    """Return whether an update has used the gradients, or a sharding framework has moved them."""
    if between(gap.rank.of_kind(Kind.OPTIMIZER_STEP), gap.earlier.seq, gap.later.seq):
        return True
    digests = gap.earlier.digests(Role.GRADIENT) + gap.update.applied
    return any(digest.contents.has_shards for digest in digests)


def _comparable(keys: Iterable[TensorKey], first: _Tensors, *others: _Tensors) -> list[TensorKey]:
    """Return the keys that all readings have, with one layout."""
    found = []
    for key in sorted(first.keys() & keys):
        if all(key in other and other[key].layout == first[key].layout for other in others):
            found.append(key)
    return found


def _factor(keys: list[TensorKey], result: _Tensors, source: _Tensors) -> float | None:
    """Return the number by which some gradients were all multiplied, if there is one."""
    fit = fit_factor(sketch_of(result[key] for key in keys), sketch_of(source[key] for key in keys))
    return fit.factor if fit and fit.residual < _MAX_RESIDUAL else None


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_TOLERANCE)


def _fault(gap: AccumulationGap, what: str, sites: list[Site], remedy: str) -> Fault:
    return Fault(
        step=gap.update.step,
        ranks=[gap.rank.number],
        message=f"{what}.",
        sites=sites + site(gap.earlier, "accumulates them") + site(gap.update.call),
        consequence=_UNEQUAL_WEIGHT,
        remedy=remedy,
    )
