"""The weights, gradients and hyperparameters of ranks that hold the same parameters."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import islice, pairwise

from ranktrace._analyzer.diff.buffers import compare_buffers
from ranktrace._analyzer.diff.comparison import Comparison, Place
from ranktrace._analyzer.diff.sampling.tallies import MOST_MEASURED
from ranktrace._analyzer.events import Event
from ranktrace._analyzer.hyperparameters import changes
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.replicas.drift import Drift
from ranktrace._analyzer.replicas.moments import Moment
from ranktrace._analyzer.run import Run
from ranktrace._tracer.format.vocabulary import Role


def _others(values: Mapping[int, Hashable]) -> list[int]:
    """One rank for each value but the first rank's. The second rank, if all are equal."""
    holders = {value: number for number, value in reversed(list(values.items()))}
    a, b = islice(values, 2)
    return sorted(number for number in holders.values() if number != a)[:MOST_MEASURED] or [b]


def compare_replicas(comparison: Comparison, drift: Drift, ranks: Mapping[int, Rank]) -> None:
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
    for earlier, moment in pairwise(drift.moments):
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


def compare_holders_of_shards(comparison: Comparison, run: Run, ranks: Mapping[int, Rank]) -> None:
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
