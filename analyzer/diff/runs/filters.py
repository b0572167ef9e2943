"""Decides which of the divergences that `by_call` finds mean something.

Some values differ between any two runs, such as unseeded generators and pickled objects. And where
a tolerance applies, most differences in bits are only rounding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.divergence import CALL, Divergence
from ranktrace._analyzer.compare.tolerance import SIGNIFICANT_BITS
from ranktrace._analyzer.compare.unsharded import joint_distance, local_tensors, tensor_gap
from ranktrace._analyzer.diff.layouts.step_view import RunScope
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.rng import generators_drawn_in, rng_draws, rng_state_at
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, DEEP_ROLES, Kind, Role

# These are held against the tolerance here. Gradients, weights and hyperparameters are, by name.
_ROLES_JUDGED_BY_CALL = (Role.BATCH, Role.INPUT, Role.OUTPUT, Role.BUFFER, Role.UPDATED_BUFFER)
# These may be all rounding, so they only say where a fault that shows elsewhere began.
_LOCATING_ROLES = (*DEEP_ROLES, Role.OUTPUT, Role.LOSS)
# Another version of torch, or another device, may well split a call into other ops and collectives.
_PLATFORM_DEPENDENT_KINDS = DEEP_KINDS | {Kind.COLLECTIVE}
# The kinds of value that a random draw can go into.
_RANDOMISED_KINDS = ("batch", "input", "output", "gradient")


class PayloadSplit(NamedTuple):
    """Divergences, divided into those that count and the collectives that affect no training."""

    counted: list[Divergence]
    incidental: list[Divergence]


def split_off_incidental_payloads(found: Sequence[Divergence], ours: RunScope) -> PayloadSplit:
    """Set aside the collectives that carry something on which the training does not depend.

    Pickles hold addresses and temporary paths. Timings and uninitialised padding differ too, and
    must not hide a later fault, so a payload counts only from the step before other values differ.
    """
    steps = [each.step for each in found if each.kind not in ("collective", "rng")]
    earliest_relevant = min(steps, default=0) - 1
    split = PayloadSplit([], [])
    for each in found:
        if each.kind != "collective":
            split.counted.append(each)
        elif each.step < earliest_relevant or _carries_a_pickle(ours.rank(each.rank), each.event):
            split.incidental.append(each)
        else:
            split.counted.append(each)
    return split


def _carries_a_pickle(rank: Rank, call: Event) -> bool:
    """`all_gather_object` and its kin send sizes and then bytes, from one source line."""
    calls = rank.steps[call.step].of_kind(Kind.COLLECTIVE)
    index = calls.index(call)
    for sizes, data in pairwise(calls[max(index - 1, 0) : index + 2]):
        dtypes = (sizes.details.get("dtype"), data.details.get("dtype"))
        if sizes.stack == data.stack and dtypes == ("int64", "uint8"):
            return True
    return False


def without_unused_generators(
    found: Sequence[Divergence], ours: RunScope, *, keep_harmless: bool
) -> list[Divergence]:
    """Keep a differing generator only where a draw from it has changed a value of the same call.

    An unseeded generator differs in any two runs. With `keep_harmless`, a draw without any effect
    counts too, if nothing else differs.
    """
    others = [each for each in found if each.kind != "rng"]
    affected_calls = {each.event for each in others if each.kind in _RANDOMISED_KINDS}
    affected_calls -= {each.event for each in others if each.role == Role.WEIGHT}
    keeps_all_draws = keep_harmless and not others
    generators = []
    for each in found:
        if each.kind != "rng" or not each.other or not each.tensors:
            continue
        if not keeps_all_draws and each.event not in affected_calls:
            continue
        drawn = _generators_drawn_for(ours.rank(each.rank), each.event)
        drawn |= _generators_drawn_for(each.other.rank, each.other.event)
        if names := [name for name in each.tensors.tensors if name in drawn]:
            tensors = replace(each.tensors, tensors=dict.fromkeys(names, math.nan))
            generators.append(replace(each, name=names[0], tensors=tensors))
    return others + generators


def _generators_drawn_for(rank: Rank, call: Event) -> frozenset[str]:
    """Return the generators drawn from inside a call, or by the training loop just before it.

    No state is known from before the first call, so there the next step shows what the loop draws.
    """
    is_first = call is _first_event_with_rng_state(rank)
    step = min(call.step + 1 if is_first else call.step, rank.step_count)
    drawn = generators_drawn_in(call)
    for draw in rng_draws(rank, rank.steps[step]):
        if draw.inside is None and (is_first or draw.seen_at is call):
            drawn = drawn.union(draw.generators)
    return drawn


@cached
def _first_event_with_rng_state(rank: Rank) -> Event | None:
    for event in rank.events:
        if rng_state_at(event, Role.RNG_BEFORE):
            return event
    return None


def beyond_tolerance(
    found: Sequence[Divergence], ours: RunScope, tolerance: DiffTolerance
) -> Iterator[Divergence]:
    """Yield the divergences in calls, generators, data and outputs that rounding cannot explain."""
    for each in found:
        if each.role == CALL:
            if each.site.kind not in _PLATFORM_DEPENDENT_KINDS:
                yield each
        elif each.kind == "rng":
            yield each
        elif each.role in _ROLES_JUDGED_BY_CALL or each.event.kind == Kind.EXIT:
            rank = ours.rank(each.rank)
            if narrowed := _narrow(each, rank, tolerance, min_elements=MAX_METRIC_ELEMENTS + 1):
                yield narrowed


def locating_divergences(
    step: int, found: Sequence[Divergence], ours: RunScope, tolerance: DiffTolerance
) -> Iterator[Divergence]:
    """Yield the losses and values inside the model that show where the fault of a step began."""
    for each in found:
        if each.step != step or each.role not in _LOCATING_ROLES:
            continue
        if narrowed := _narrow(each, ours.rank(each.rank), tolerance, min_elements=1):
            yield narrowed


def _narrow(
    divergence: Divergence, rank: Rank, tolerance: DiffTolerance, min_elements: int
) -> Divergence | None:
    """Return the divergence with only its tensors that are beyond the tolerance, if there are any.

    Floating-point tensors of fewer than `min_elements` are passed over.
    """
    assert divergence.other is not None
    ours = local_tensors(rank, divergence.event, divergence.role)
    theirs = local_tensors(divergence.other.rank, divergence.other.event, divergence.role)
    gaps = {name: tensor_gap(ours.get(name), theirs.get(name)) for name in ours | theirs}
    names = []
    rounded = {}
    for name, gap in gaps.items():
        tensor = ours.get(name) or theirs[name]
        # Labels and token ids are not rounded, so every bit of them counts.
        if divergence.role == Role.BATCH and tensor.dtype not in SIGNIFICANT_BITS:
            if gap.bits_differ:
                names.append(name)
        elif math.prod(tensor.shape) >= min_elements:
            rounded[name] = gap

    limit = tolerance.limit(divergence.step)
    joint = joint_distance(rounded.values())
    if not joint <= limit:
        names += [name for name, gap in rounded.items() if not gap.distance <= limit]
    if not names:
        return None
    tensors = TensorDifferences({name: gaps[name].distance for name in names}, len(gaps), joint)
    return replace(divergence, name=names[0], distance=gaps[names[0]].distance, tensors=tensors)
