"""Which ranks agree at the first divergence, and which is at fault if the trace can tell."""

import math
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from tracer.format.reader import Tensor
from tracer.format.vocabulary import Kind, Role

from ..events import Event
from ..partners import odd_ones_out
from ..rank import Rank
from ..run import Run
from ..sketches import fit, sketch_of, tolerance_of
from ..steps import Ending
from ..words import span_of_ranks
from .closer import lone_change
from .comparison import Comparison, Divergence
from .wholes import as_read, gap

_CLEARLY = 3  # times as far off
_Calls = Mapping[Rank, Event]


def assign_blame(comparison: Comparison, run: Run) -> None:
    """All ranks of the run bear witness, also where only two were asked about."""
    if (first := comparison.first) is None or not first.peers:
        return
    calls = {run.ranks[number]: event for number, event in first.peers.items()}
    name = (
        next(iter(first.tensors.tensors))
        if first.tensors and first.kind == "collective"
        else first.name
    )
    values = {rank.number: _value(first, name, event) for rank, event in calls.items()}
    if first.values and "skipped" in first.values:
        values = {rank.number: rank.steps[event.step].ending for rank, event in calls.items()}
    if first.values == ("called", "not called"):
        members = run.ranks[first.rank].group_of(first.event)
        values |= {number: None for number in members if number in run.ranks.keys() - values.keys()}
    groups: dict[Hashable, list[int]] = {}
    for number, value in values.items():
        if value is not None or first.role != Role.RECEIVED:
            groups.setdefault(value, []).append(number)
    comparison.groups = sorted(groups.values(), key=len, reverse=True)
    values = {number: value for value, numbers in groups.items() for number in numbers}
    verdicts = _verdicts(first, name, calls, values)
    blame, why = next(((b, why) for b, why in verdicts if 0 < len(b) < len(values)), ([], ""))
    comparison.blame = sorted(number for number in blame if number in comparison.ranks)
    if comparison.blame:
        comparison.remarks.append(f"Suspect {span_of_ranks(comparison.blame)}: {why}.")
    if first.kind == "collective":
        comparison.carried = _carried(run.ranks[first.rank], first.event, name)


def _value(first: Divergence, name: str, event: Event) -> Hashable:
    if not first.role:
        return event.subject
    if first.role == Role.HYPERPARAMETER:
        key = name.rpartition(".")[2]
        return repr([group.get(key) for group in event.details["groups"]])
    hashes = tuple(each for (_, n), each in event.column(first.role, "hash").items() if n == name)
    has_detail = all(reading.has_detail for reading in event.read_as(first.role))
    return (hashes if has_detail else event.rollups(first.role)) or None


def _verdicts(
    first: Divergence, name: str, calls: _Calls, values: Mapping[int, Hashable]
) -> Iterator[tuple[list[int], str]]:
    yield odd_ones_out(values), "the other ranks agree"
    yield [n for n, value in values.items() if value == Ending.SKIPPED], "it skipped the update"
    tensors = {rank: _named(event, first.role, name) for rank, event in calls.items()}
    held = {rank: tensor for rank, tensor in tensors.items() if tensor}
    if len(held) < len(calls):
        return
    if first.role == Role.UPDATED_WEIGHT:
        yield _leaping(calls, name), "one element moved far more than the update explains"
        return
    known = set.intersection(*(_seen_before(r, e, first.role, name) for r, e in calls.items()))
    if first.event.subject == "broadcast":
        known |= {each for e in calls.values() for each in e.column(Role.SENT, "hash").values()}
    changed = [rank.number for rank, tensor in held.items() if tensor.hash not in known]
    yield changed, "all ranks had the same value, and it changed only there"
    yield (
        _off_the_sum(first, name, calls, held),
        "its value is not what the ranks' inputs add up to",
    )


def _named(event: Event, role: str, name: str) -> Tensor | None:
    return next((t for (_, each), t in event.tensors(role).items() if each == name), None)


def _seen_before(rank: Rank, event: Event, role: str, name: str) -> set[int]:
    """The tensor's last value, and the results of collectives since."""
    roles = {
        Role.WEIGHT: (Role.UPDATED_WEIGHT,),
        Role.BUFFER: (Role.UPDATED_BUFFER, Role.BUFFER),
        Role.UPDATED_BUFFER: (Role.BUFFER,),
        Role.APPLIED_GRADIENT: (Role.GRADIENT,),
    }
    earlier = next((each for key, each in roles.items() if key == role), ())
    seen: set[int] = set()
    events = [
        e for step in rank.steps[max(event.step - 1, 0) : event.step + 1] for e in step.events
    ]
    for other in (each for each in reversed(events) if each.seq < event.seq and earlier):
        seen.update(other.column(Role.RECEIVED, "hash").values())
        if tensor := next(filter(None, (_named(other, each, name) for each in earlier)), None):
            return seen | {tensor.hash}
    return seen


def _off_the_sum(
    first: Divergence, name: str, calls: _Calls, held: Mapping[Rank, Tensor]
) -> list[int]:
    """Sketches are linear, so they show which result is the sum of what went in."""
    terms = [_contribution(rank, event, first.role, name) for rank, event in calls.items()]
    inputs = [term for term in terms if term]
    if len(inputs) < len(terms) or (tolerance := tolerance_of(inputs)) is None:
        return []
    total = np.sum([sketch_of([term]) for term in inputs], axis=0)
    fits = {rank.number: t.is_finite and fit(sketch_of([t]), total) for rank, t in held.items()}
    off = {number: each.residual if each else math.inf for number, each in fits.items()}
    if (best := min(off.values())) > tolerance:
        return []
    floor = tolerance / 100 if tolerance < 1e-3 else tolerance / 5  # rounding has few outliers
    return [number for number, each in off.items() if each > max(_CLEARLY * best, floor)]


def _contribution(rank: Rank, event: Event, role: str, name: str) -> Tensor | None:
    if role == Role.RECEIVED:
        return _named(event, Role.SENT, name)
    backward = rank.steps[event.step].last_before(event, Kind.BACKWARD)
    is_gradient = role in (Role.APPLIED_GRADIENT, Role.GRADIENT)
    source = event if event.kind == Kind.BACKWARD else backward
    return _named(source, Role.LOCAL_GRADIENT, name) if source and is_gradient else None


def _leaping(calls: _Calls, name: str) -> list[int]:
    moves, after = {}, []
    for rank, event in calls.items():
        forwards = rank.steps[event.step].training_forwards
        found = (as_read(rank, each, Role.WEIGHT).get(name) for each in forwards)
        if (before := next(filter(None, found), None)) is None:
            return []
        after.append(as_read(rank, event, Role.UPDATED_WEIGHT)[name])
        moves[rank.number] = gap(before, after[-1]).size
    if any(map(math.isnan, moves.values())):
        return [number for number, size in moves.items() if math.isnan(size)]
    is_lone = any(lone_change(after[0], each) for each in after[1:])
    return [n for n, size in moves.items() if is_lone and size > _CLEARLY * min(moves.values())]


def _carried(rank: Rank, call: Event, name: str) -> list[str]:
    """The gradients, weights or buffers that a collective's payload is."""
    hashes = {
        tensor.hash for role in (Role.SENT, Role.RECEIVED) if (tensor := _named(call, role, name))
    }
    roles = (Role.LOCAL_GRADIENT, Role.GRADIENT, Role.APPLIED_GRADIENT, Role.WEIGHT, Role.BUFFER)
    columns = (
        event.column(role, "hash") for event in rank.steps[call.step].events for role in roles
    )
    return list(
        {key[1]: None for column in columns for key, each in column.items() if each in hashes}
    )
