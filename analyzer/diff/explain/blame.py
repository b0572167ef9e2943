"""Which ranks agree at the first divergence, and which is at fault if the trace can tell."""

import math
from collections.abc import Hashable, Iterator, Mapping
from functools import partial

import numpy as np

from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of, sum_tolerance
from ranktrace._analyzer.diff.explain.blame_evidence import Testimony, named, testify
from ranktrace._analyzer.diff.explain.first_tensor import lone_change
from ranktrace._analyzer.diff.result import DiffResult, Divergence
from ranktrace._analyzer.diff.sampling.one_run import RankSample
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

_CLEARLY = 3  # times as far off
_Testimonies = Mapping[int, Testimony]


def assign_blame(comparison: DiffResult, sample: RankSample) -> None:
    """All ranks of the run bear witness, also where only two were asked about."""
    if (first := comparison.first) is None or not first.peers:
        return
    name = (
        next(iter(first.tensors.tensors))
        if first.tensors and first.kind == "collective"
        else first.name
    )
    heard = _hear(first, name, sample)
    values = _values(first, heard, sample)
    groups: dict[Hashable, list[int]] = {}
    for number, value in values.items():
        groups.setdefault(value, []).append(number)
    comparison.groups = sorted(groups.values(), key=len, reverse=True)
    verdicts = _verdicts(first, heard, values)
    blame, why = next(((b, why) for b, why in verdicts if 0 < len(b) < len(values)), ([], ""))
    comparison.blame = sorted(set(blame).intersection(comparison.ranks))
    if comparison.blame:
        comparison.remarks.append(f"Suspect {span_of_ranks(comparison.blame)}: {why}.")
    if first.kind == "collective":
        comparison.carried = _carried(sample.read.ranks[first.rank], first.event, name)


def _hear(first: Divergence, name: str, sample: RankSample) -> _Testimonies:
    """A rank that had the values of another votes like it, and is read only if no vote decides."""
    peers, ranks, unread = first.peers or {}, sample.read.ranks, sample.unread_peers(first)
    question = partial(testify, first.role, name)
    heard = {number: question(ranks[number], event) for number, event in peers.items()}
    if first.values and "skipped" in first.values:
        heard = {n: Testimony(ranks[n].steps[event.step].ending) for n, event in peers.items()}
    if not first.role:  # a matter of conduct
        return dict(sorted((heard | {n: heard[each.like] for n, each in unread.items()}).items()))

    def ask(numbers: list[int]) -> dict[int, Testimony]:
        return sample.ask(question, {n: (unread[n].like, peers[unread[n].like]) for n in numbers})

    votes = {number: heard[each.same] for number, each in unread.items() if each.same is not None}
    heard |= votes | ask([number for number in unread if number not in votes])
    if not minority_ranks(_values(first, heard, sample)):
        heard |= ask(list(votes))
    return dict(sorted(heard.items()))


def _values(first: Divergence, heard: _Testimonies, sample: RankSample) -> dict[int, Hashable]:
    values = {number: each.value for number, each in heard.items()}
    if first.values == ("called", "not called"):
        members = sample.read.ranks[first.rank].group_of(first.event)
        values |= {n: None for n in members if n in sample.whole.ranks and n not in values}
    return {n: v for n, v in values.items() if v is not None or first.role != Role.RECEIVED}


def _verdicts(
    first: Divergence, heard: _Testimonies, values: Mapping[int, Hashable]
) -> Iterator[tuple[list[int], str]]:
    yield minority_ranks(values), "the other ranks agree"
    yield [n for n, value in values.items() if value == StepEnding.SKIPPED], "it skipped the update"
    held = {number: each.tensor for number, each in heard.items() if each.tensor}
    if len(held) < len(heard):
        return
    if first.role == Role.UPDATED_WEIGHT:
        yield _leaping(heard), "one element moved far more than the update explains"
        return
    known = frozenset.intersection(*(each.seen_before for each in heard.values()))
    if first.event.subject == "broadcast":
        known = known.union(*(each.sent for each in heard.values()))
    changed = [number for number, tensor in held.items() if tensor.hash not in known]
    yield changed, "all ranks had the same value, and it changed only there"
    yield _off_the_sum(heard, held), "its value is not what the ranks' inputs add up to"


def _off_the_sum(heard: _Testimonies, held: Mapping[int, RecordedTensor]) -> list[int]:
    """Sketches are linear, so they show which result is the sum of what went in."""
    inputs = [each.contribution for each in heard.values() if each.contribution]
    if len(inputs) < len(heard) or (tolerance := sum_tolerance(inputs)) is None:
        return []
    total = np.sum([sketch_of([term]) for term in inputs], axis=0)
    fits = {number: t.is_finite and fit_factor(sketch_of([t]), total) for number, t in held.items()}
    off = {number: each.residual if each else math.inf for number, each in fits.items()}
    if (best := min(off.values())) > tolerance:
        return []
    floor = tolerance / 100 if tolerance < 1e-3 else tolerance / 5  # rounding has few outliers
    return [number for number, each in off.items() if each > max(_CLEARLY * best, floor)]


def _leaping(heard: _Testimonies) -> list[int]:
    moves = {number: each.move[0] for number, each in heard.items() if each.move}
    if len(moves) < len(heard):
        return []
    if any(map(math.isnan, moves.values())):
        return [number for number, size in moves.items() if math.isnan(size)]
    lowest, *others = (each.move[1] for each in heard.values() if each.move)
    is_lone, least = any(lone_change(lowest, each) for each in others), min(moves.values())
    return [number for number, size in moves.items() if is_lone and size > _CLEARLY * least]


def _carried(rank: Rank, call: Event, name: str) -> list[str]:
    """The gradients, weights or buffers that a collective's payload is."""
    hashes = {
        tensor.hash for role in (Role.SENT, Role.RECEIVED) if (tensor := named(call, role, name))
    }
    roles = (Role.LOCAL_GRADIENT, Role.GRADIENT, Role.APPLIED_GRADIENT, Role.WEIGHT, Role.BUFFER)
    columns = (
        event.column(role, "hash") for event in rank.steps[call.step].events for role in roles
    )
    return list(
        {key[1]: None for column in columns for key, each in column.items() if each in hashes}
    )
