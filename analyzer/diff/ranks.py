"""The ranks of one run. Only what should be equal is compared: their batches are not."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from tracer.format.errors import TraceError
from tracer.format.vocabulary import Role

from ..drift import Drift, drifts
from ..events import Event
from ..executor import Executor
from ..hyperparameters import changes
from ..rank import Rank
from ..replicas import Moment
from ..run import Run
from ..steps import Ending
from ..words import counted, span_of_ranks
from .blame import assign_blame
from .buffers import compare_buffers
from .closer import look_closer
from .comparison import Comparison, Divergence, Place
from .near_replicas import compare_near_replicas
from .order import hunks
from .pairing import common_kinds
from .results import compare_collectives
from .sampling.ranks import Sample, sample_ranks
from .sampling.sample import is_large, part_of
from .sampling.tallies import MOST_MEASURED


def diff_ranks(run: Run, a: int, b: int, executor: Executor | None = None) -> Comparison:
    both = part_of(run, (a, b))
    if a == b:
        raise TraceError(f"both sides are rank {a} of {run.path}")
    named = f"ranks {a} and {b}"
    # The others have a say only in what a difference means, and in who is to blame.
    if (
        executor
        and len(run.ranks) > 2
        and is_large(run)
        and not any(map(_has_parted, drifts(both)))
    ):
        with suppress(TraceError):
            if (comparison := _diff(Sample(both, both), [a, b], named, "both")).equal:
                return comparison
    return _diff(sample_ranks(run, executor, (a, b)), [a, b], named, "both")


def diff_all_ranks(run: Run, executor: Executor | None = None) -> Comparison:
    if len(run.ranks) < 2:
        raise TraceError(f"{run.path} has only {span_of_ranks(run.ranks)}; name a second run")
    sample = sample_ranks(run, executor)
    comparison = _diff(sample, list(run.ranks), span_of_ranks(run.ranks), "several")
    if missing := sample.whole.missing_ranks:
        comparison.notes.append(f"Not compared: {span_of_ranks(missing)}, with no trace.")
    return comparison


def _has_parted(drift: Drift) -> bool:
    return bool(drift.unexplained or drift.deliberate)


def _diff(sample: Sample, numbers: list[int], named: str, holders: str) -> Comparison:
    run, whole = sample.read, sample.whole
    ranks = {number: run.ranks[number] for number in numbers if number in run.ranks}
    comparison = Comparison(_sides(*numbers[:2]), runs=(whole, whole), ranks=numbers)
    for drift in drifts(run):
        with comparison.within(drift.replicas, sample.times.get(drift.replicas, 1)):
            _compare_replicas(comparison, drift, ranks)
    compare_near_replicas(comparison, ranks)
    if not comparison.compared:
        comparison.notes.append(f"No parameter is known to be held by {holders} ranks.")
    compare_collectives(comparison, run, ranks, sample.times)
    if not comparison.compared and not comparison.divergences:
        raise TraceError(
            f"{named} have nothing that should be equal: no parameter is known to be held by "
            f"{holders}, and they share no collective's result"
        )
    _compare_holders_of_shards(comparison, run, ranks)
    if (first := comparison.first) and first.other:
        ours, theirs = ranks[first.rank], first.other.rank
        comparison.sides = _sides(ours.number, theirs.number)
        step = _date_by_skipped_update(comparison, first, run)
        comparison.order = hunks(ours, theirs, common_kinds(ours, theirs), [step])
        look_closer(comparison, ranks)
        assign_blame(comparison, sample)
    comparison.notes += _lengths([whole.ranks[number] for number in numbers])
    return comparison


def _date_by_skipped_update(comparison: Comparison, first: Divergence, run: Run) -> int:
    """Weights part where only one rank updates them, though they are read again only later."""
    if first.kind != "weight" or not first.other or not first.peers:
        return first.step
    number, theirs = first.event.step - 1, first.other.rank
    if number < 0 or first.other.event.step != first.event.step:
        return first.step
    steps = {n: run.ranks[n].steps[number] for n in first.peers if number < run.ranks[n].step_count}
    done = {Ending.UPDATE: "applied", Ending.SKIPPED: "skipped"}
    a, b = (steps[n] for n in (first.rank, theirs.number))
    if {a.ending, b.ending} != done.keys() or not a.last or not b.last:
        return first.step
    peers = {n: step.last for n, step in steps.items() if step.last}
    values, other = (done[a.ending], done[b.ending]), Place(theirs, b.last)
    comparison.divergences.append(
        Divergence(
            *(first.rank, a.last, "", "the update", math.nan, None, values, other),
            side=int(b.ending == Ending.UPDATE),
            peers=peers,
            unit=first.unit,
        )
    )
    return number


def _sides(a: int, b: int) -> tuple[str, str]:
    return f"rank {a}", f"rank {b}"


def _lengths(ranks: Collection[Rank]) -> Iterator[str]:
    by_count: dict[int, list[int]] = {}
    for rank in ranks:
        by_count.setdefault(rank.step_count, []).append(rank.number)
    if len(by_count) > 1:
        parts = (f"{counted(count, 'step')} on {span_of_ranks(n)}" for count, n in by_count.items())
        yield f"They finished {', '.join(parts)}."


def _others(values: Mapping[int, Hashable]) -> list[int]:
    """One rank for each value but the first rank's. The second rank, if all are equal."""
    holders = {value: number for number, value in reversed(list(values.items()))}
    a, b = islice(values, 2)
    return sorted(number for number in holders.values() if number != a)[:MOST_MEASURED] or [b]


def _compare_replicas(comparison: Comparison, drift: Drift, ranks: Mapping[int, Rank]) -> None:
    counting, deliberate = {*drift.unexplained, *_overwritten(drift)}, set(drift.deliberate)
    holders = set(drift.replicas.ranks)
    members = [number for number in ranks if number in holders]
    parted, shared = [], []
    for moment in drift.moments:
        if len(present := [number for number in members if number in moment.sightings]) < 2:
            continue
        a = present[0]
        candidates = _others({number: _value(moment, number) for number in present})
        b, tensors = max(((b, moment.between(a, b)) for b in candidates), key=lambda e: e[1].size)
        events = {number: sighting.event for number, sighting in moment.sightings.items()}
        if not tensors or moment in counting:
            with comparison.against(Place(ranks[b], events[b]), events):
                comparison.add_tensors(a, events[a], moment.role, tensors)
        elif moment in deliberate:
            parted.append(moment.step)
        if moment.role == Role.UPDATED_WEIGHT and moment not in deliberate:
            _compare_hyperparameters(comparison, ranks, events, present)
        shared.append((moment, present))
    if not parted:
        compare_buffers(comparison, shared)
    else:
        comparison.notes.append(
            f"{drift.replicas.model} differs at times from step {parted[0]}, and the program "
            "closes the gap with a collective, as local SGD does. That is not counted."
        )


def _value(moment: Moment, number: int) -> Hashable:
    """A roll-up covers all tensors of a reading, of which only some may be replicas."""
    if moment.replicas.inferred is None:
        return moment.sightings[number].reading.rollup
    return tuple(tensor.hash for tensor in moment.tensors(number).values())


def _overwritten(drift: Drift) -> Iterator[Moment]:
    """No averaging plans for weights that part between an update and the next forward pass."""
    deliberate = set(drift.deliberate)
    for earlier, moment in zip(drift.moments, drift.moments[1:], strict=False):
        follows = (earlier.role, moment.role) == (Role.UPDATED_WEIGHT, Role.WEIGHT)
        is_next = earlier.sightings.keys() == moment.sightings.keys() and all(
            earlier.sightings[number].event.step + 1 == sighting.event.step
            for number, sighting in moment.sightings.items()
        )
        if moment in deliberate and follows and is_next and not earlier.difference:
            yield moment


def _compare_hyperparameters(
    comparison: Comparison, ranks: Mapping[int, Rank], calls: Mapping[int, Event], among: list[int]
) -> None:
    a, *others = among
    groups = {number: calls[number].details["groups"] for number in among}
    unequal = (b for b in others if groups[a] != groups[b] and changes(groups[a], groups[b]))
    b = next(unequal, others[0])
    with comparison.against(Place(ranks[b], calls[b]), calls):
        comparison.add_hyperparameters(a, calls[a], groups[a], groups[b])


def _compare_holders_of_shards(comparison: Comparison, run: Run, ranks: Mapping[int, Rank]) -> None:
    """The shards of one parameter differ, but are updated with the same hyperparameters."""
    updates: dict[Hashable, dict[int, Event]] = {}
    for rank in run.ranks.values():
        held: dict[str, frozenset[str]] = {}
        for call in (update.outermost_step for update in rank.updates if not update.skipped):
            if call.subject not in held:
                readings = [each for each in call.read_as(Role.UPDATED_WEIGHT) if not each.replicas]
                tensors = (tensor for each in readings for tensor in each.tensors().values())
                held[call.subject] = frozenset(t.name for t in tensors if "whole_shape" in t.layout)
            if names := held[call.subject]:
                updates.setdefault((names, call.subject, call.step), {})[rank.number] = call
    for calls in updates.values():
        if len(among := [number for number in ranks if number in calls]) > 1:
            _compare_hyperparameters(comparison, ranks, calls, among)
