"""Which of the differences between counterparts, call by call, mean something."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.unsharded import as_read, gap, joint_distance
from ranktrace._analyzer.diff.result import Divergence
from ranktrace._analyzer.diff.runs.precision import BITS
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.rng import generators_drawn_in, rng_draws, rng_state_at
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, DEEP_ROLES, Kind, Role

# Gradients, weights and hyperparameters are judged by name.
_JUDGED = (Role.BATCH, Role.INPUT, Role.OUTPUT, Role.BUFFER, Role.UPDATED_BUFFER)
_LOCATING = (*DEEP_ROLES, Role.OUTPUT, Role.LOSS)
_DRAWN_INTO = ("batch", "input", "output", "gradient")


def without_idle_generators(
    found: list[Divergence], ranks: Mapping[int, Rank], *, keep_harmless: bool
) -> list[Divergence]:
    """An unseeded generator differs in any two runs. It counts where a draw made a difference."""
    others = [each for each in found if each.kind != "rng"]
    affected = {each.event for each in others if each.kind in _DRAWN_INTO}
    affected -= {each.event for each in others if each.role == Role.WEIGHT}
    kept = []
    for each in found:
        if not (each.kind == "rng" and each.other and each.tensors):
            continue
        if each.event in affected or (keep_harmless and not others):
            drawn = _drawn_for(ranks[each.rank], each.event) | _drawn_for(*each.other)
            if names := [name for name in each.tensors.tensors if name in drawn]:
                tensors = replace(each.tensors, tensors=dict.fromkeys(names, math.nan))
                kept.append(replace(each, name=names[0], tensors=tensors))
    return others + kept


def _drawn_for(rank: Rank, event: Event) -> frozenset[str]:
    """Inside a call, or by the loop just before. The first call has no before, so the next step
    shows whether the loop draws."""
    is_first = event is _first_with_state(rank)
    number = min(event.step + is_first, rank.step_count)
    found = rng_draws(rank, rank.steps[number])
    by_loop = (d for d in found if d.inside is None and (is_first or d.seen_at is event))
    return generators_drawn_in(event).union(*(draw.generators for draw in by_loop))


@cached
def _first_with_state(rank: Rank) -> Event | None:
    return next((event for event in rank.events if rng_state_at(event, Role.RNG_BEFORE)), None)


def without_idle_payloads(
    found: list[Divergence], ranks: Mapping[int, Rank]
) -> tuple[list[Divergence], list[Divergence]]:
    """Returns those that count, and the collectives that carry what no training depends on.

    Pickles hold addresses and temporary paths. Timings and uninitialised padding differ too, and
    must not hide a later fault.
    """
    steps = (each.step for each in found if each.kind not in ("collective", "rng"))
    parting = min(steps, default=0)
    kept: list[Divergence] = []
    idle: list[Divergence] = []
    for each in found:
        is_idle = each.kind == "collective" and (
            each.step < parting - 1 or _is_of_a_pickle(ranks[each.rank], each.event)
        )
        (idle if is_idle else kept).append(each)
    return kept, idle


def _is_of_a_pickle(rank: Rank, call: Event) -> bool:
    """The collectives of objects send sizes and then bytes, from one line."""
    calls = rank.steps[call.step].of_kind(Kind.COLLECTIVE)
    index = calls.index(call)
    pairs = pairwise(calls[max(index - 1, 0) : index + 2])
    return any(
        a.stack == b.stack and [e.details.get("dtype") for e in (a, b)] == ["int64", "uint8"]
        for a, b in pairs
    )


def beyond_tolerance(
    found: list[Divergence], ranks: Mapping[int, Rank], tolerance: DiffTolerance
) -> Iterator[Divergence]:
    """Another version or device may well split a call into other ops and collectives."""
    for each in found:
        if not each.role:
            if each.site.kind not in DEEP_KINDS | {Kind.COLLECTIVE}:
                yield each
        elif each.kind == "rng":
            yield each
        elif each.role in _JUDGED or each.event.kind == Kind.EXIT:
            yield from _if_beyond(
                each, ranks[each.rank], tolerance, smallest=MAX_METRIC_ELEMENTS + 1
            )


def leading_to(
    first: Divergence, found: list[Divergence], ranks: Mapping[int, Rank], tolerance: DiffTolerance
) -> Iterator[Divergence]:
    """Values inside a model, and losses, may be all rounding. They only say where a fault began."""
    for each in found:
        if each.step == first.step and each.role in _LOCATING:
            yield from _if_beyond(each, ranks[each.rank], tolerance, smallest=1)


def _if_beyond(
    divergence: Divergence, rank: Rank, tolerance: DiffTolerance, smallest: int
) -> Iterator[Divergence]:
    assert divergence.other is not None
    role = divergence.role
    ours, theirs = as_read(rank, divergence.event, role), as_read(*divergence.other, role)
    gaps = {name: gap(ours.get(name), theirs.get(name)) for name in {**ours, **theirs}}
    wholes = theirs | ours
    limit = tolerance.limit(divergence.step)
    labels = [name for name in gaps if role == Role.BATCH and wholes[name].dtype not in BITS]
    names = [name for name in labels if gaps[name].is_certain]
    rounded = {
        name: each
        for name, each in gaps.items()
        if name not in labels and math.prod(wholes[name].shape) >= smallest
    }
    if not (joint := joint_distance(rounded.values())) <= limit:
        names += [name for name, each in rounded.items() if not each.distance <= limit]
    if names:
        tensors = TensorDifferences({name: gaps[name].distance for name in names}, len(gaps), joint)
        yield replace(divergence, name=names[0], distance=gaps[names[0]].distance, tensors=tensors)
