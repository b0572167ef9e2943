"""Checks that collectives returned what the ranks' inputs imply, for `collective-wrong-result`.

Copies are checked by their hashes. Sums are checked by their sketches, which are linear: the sketch
of a sum is the sum of the sketches. This reads every tensor's fingerprint, so it is applied only to
the few collectives that `suspect_results.py` cannot clear more cheaply.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.sketches import sketch_of, sum_tolerance
from ranktrace._analyzer.distributed.collectives import MatchedCollective, match_collectives
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint, sync_points
from ranktrace._analyzer.distributed.suspect_results import is_suspect_mean, suspect_collectives
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.collectives import input_factor
from ranktrace._analyzer.trace.index.sums import averaging_backward
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.wrapper_names import names_wrappers
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

# Outside these norms a sketch says nothing. Uninitialised padding can be that large or that small.
_MIN_NORM = 1e-6
_MAX_NORM = 1e30
_SMALLEST_FLOAT16 = 2.0**-24  # also the spacing of its numbers below 6e-5

_Payload = list[RecordedTensor]
_PayloadByRank = dict[int, _Payload]


class WrongResult(NamedTuple):
    """A collective from which some ranks received something else than the inputs imply."""

    collective: MatchedCollective
    wrong_ranks: list[int]


class WrongMean(NamedTuple):
    """A backward pass after which DDP's gradients are not the mean of the ranks' local ones."""

    point: SyncPoint  # the applied gradients
    backward: Event
    wrong_ranks: list[int]


def wrong_results(run: Run) -> Iterator[WrongResult]:
    """Yield the collectives with a wrong result, group by group."""
    for sequence in match_collectives(run):
        if sequence.channel.backend == "fake":  # it delivers nothing, on purpose
            continue
        for collective in suspect_collectives(run, sequence):
            wrong_ranks = _audit(collective)
            if wrong_ranks and not _may_be_read_early(run, collective, wrong_ranks):
                yield WrongResult(collective, wrong_ranks)


def _audit(collective: MatchedCollective) -> list[int]:
    """Return the ranks whose result is wrong."""
    audit = _AUDITS.get(collective.first.subject)
    if audit is None or collective.absent or collective.is_mismatched:
        return []
    sent = _payloads(collective, Role.SENT)
    results = _payloads(collective, Role.RECEIVED)
    received = {rank: payload for rank, payload in results.items() if payload}
    if not received:
        return []
    return audit(collective, sent, received)


def _may_be_read_early(run: Run, collective: MatchedCollective, wrong_ranks: list[int]) -> bool:
    """Release 0.1.0 read the result of a call that NCCL had coalesced before there was one."""
    if collective.backend == "gloo" or not names_wrappers(run.ranks[wrong_ranks[0]]):
        return False
    receivers = [call for call in collective.calls.values() if call.readings_of(Role.RECEIVED)]
    return len(wrong_ranks) == len(receivers)


def _payloads(collective: MatchedCollective, role: Role) -> _PayloadByRank:
    calls = collective.calls
    return {rank: list(calls[rank].tensors(role).values()) for rank in collective.members}


def _audit_broadcast(
    collective: MatchedCollective, sent: _PayloadByRank, received: _PayloadByRank
) -> list[int]:
    root = collective.members[collective.first.details["root"]]
    expected = _hashes(sent[root])
    if not expected:
        return []
    return [rank for rank, payload in received.items() if _hashes(payload) != expected]


def _audit_all_reduce(
    collective: MatchedCollective, sent: _PayloadByRank, received: _PayloadByRank
) -> list[int]:
    factors = _factors(collective)
    if factors is None:
        return []
    terms = list(sent.values())
    return [rank for rank, payload in received.items() if _sums_differ([payload], terms, factors)]


def _audit_reduce_scatter(
    collective: MatchedCollective, sent: _PayloadByRank, received: _PayloadByRank
) -> list[int]:
    factors = _factors(collective)
    if factors is None or not all(sent.values()):
        return []
    if all(map(_is_placed_in_whole, received.values())):
        # The shares can be checked only all together, so no single rank can be named.
        if len(received) < len(sent):
            return []
        is_wrong = _sums_differ(list(received.values()), list(sent.values()), factors)
        return list(received) if is_wrong else []

    # Each rank sent a list with one tensor for each member.
    if any(len(payload) != len(sent) for payload in sent.values()):
        return []
    wrong_ranks = []
    for rank, result in received.items():
        index = collective.members.index(rank)
        terms = [[payload[index]] for payload in sent.values()]
        if _sums_differ([result], terms, factors):
            wrong_ranks.append(rank)
    return wrong_ranks


def _audit_all_gather(
    _collective: MatchedCollective, sent: _PayloadByRank, received: _PayloadByRank
) -> list[int]:
    pieces = list(sent.values())
    if all(map(_is_placed_in_whole, pieces)):
        # Each piece is sketched at its place in the whole, so the whole is their sum.
        ones = [1.0] * len(pieces)
        return [rank for rank, whole in received.items() if _sums_differ([whole], pieces, ones)]
    if any(len(piece) != 1 for piece in pieces):
        return []
    expected = [piece[0].hash for piece in pieces]
    complete = {rank: payload for rank, payload in received.items() if len(payload) == len(pieces)}
    return [rank for rank, payload in complete.items() if _hashes(payload) != expected]


_AUDITS = {
    "broadcast": _audit_broadcast,
    "all_reduce": _audit_all_reduce,
    "reduce_scatter": _audit_reduce_scatter,
    "all_gather": _audit_all_gather,
}


def _factors(collective: MatchedCollective) -> list[float] | None:
    """Return each member's weight in the sum, or None if the reduction is no known sum."""
    divisor = len(collective.members) if collective.first.details.get("op") == "avg" else 1
    factors = []
    for rank in collective.members:
        factor = input_factor(collective.calls[rank].details)
        if factor is None:
            return None
        factors.append(factor / divisor)
    return factors


def _hashes(payload: _Payload) -> list[int]:
    return [tensor.hash for tensor in payload]


def _is_placed_in_whole(payload: _Payload) -> bool:
    """Return whether each tensor was sketched as a slice of the collective's whole buffer."""
    return bool(payload) and all("start" in tensor.layout for tensor in payload)


def _sums_differ(results: list[_Payload], terms: list[_Payload], factors: list[float]) -> bool:
    """Return whether the sum of the results is provably not the weighted sum of the terms."""
    payloads = results + terms
    tolerance = sum_tolerance(chain.from_iterable(payloads))
    if tolerance is None or len({len(payload) for payload in payloads}) > 1:
        return False
    actual = np.sum([sketch_of(payload) for payload in results], axis=0)
    expected = np.dot(factors, [sketch_of(payload) for payload in terms])
    scale = float(np.dot(np.abs(factors), [_norm(payload) for payload in terms]))
    if not _MIN_NORM < scale < _MAX_NORM:
        return False
    allowed = tolerance * math.sqrt(len(terms)) * scale
    if any(factor != 1 for factor in factors):
        allowed += sum(map(_underflow, terms))
    return bool(np.linalg.norm(actual - expected) > allowed)


def _underflow(payload: _Payload) -> float:
    """Return how much of a term may be lost when NCCL scales it in float16, before it adds."""
    elements = 0
    for tensor in payload:
        if tensor.layout["dtype"] == "float16":
            elements += math.prod(tensor.layout["shape"])
    return _SMALLEST_FLOAT16 * math.sqrt(elements)


def _norm(payload: _Payload) -> float:
    return math.hypot(*(tensor.norm for tensor in payload))


def wrong_ddp_means(run: Run) -> Iterator[WrongMean]:
    """Yield the first wrong mean of each group of declared replicas.

    DDP waits for its all-reduces in C++, so their results show only in the gradients.
    """
    for replicas, points in sync_points(run).items():
        if replicas.inferred is not None:
            continue
        for point in points:
            if point.role != Role.APPLIED_GRADIENT or len(point.ranks) < len(replicas.ranks):
                continue
            if is_suspect_mean(run, point) and (wrong := _audit_mean(point)):
                yield wrong
                break


def _audit_mean(point: SyncPoint) -> WrongMean | None:
    backwards = []
    local_tensors = {}
    reduced_tensors = {}
    for number, (rank, update, reading) in point.by_rank.items():
        backward = averaging_backward(rank, update)
        if backward is None:
            return None
        backwards.append(backward)
        local_tensors[number] = backward.tensors(Role.LOCAL_GRADIENT, reading.owner)
        reduced_tensors[number] = backward.tensors(Role.GRADIENT, reading.owner)

    first, *others = [*local_tensors.values(), *reduced_tensors.values()]
    keys = [key for key in first if all(key in tensors for tensors in others)]
    if not keys:
        return None
    local = _select(local_tensors, keys)
    reduced = _select(reduced_tensors, keys)
    terms = list(local.values())
    factors = [1 / len(terms)] * len(terms)
    wrong_ranks = [rank for rank in reduced if _sums_differ([reduced[rank]], terms, factors)]
    # A gradient that was not reduced at all is no wrong result. Other rules say why it was not.
    if not wrong_ranks or any(_has_unreduced(local[rank], reduced[rank]) for rank in wrong_ranks):
        return None
    return WrongMean(point, backwards[-1], wrong_ranks)


def _select(
    by_rank: dict[int, dict[TensorKey, RecordedTensor]], keys: list[TensorKey]
) -> _PayloadByRank:
    return {rank: [tensors[key] for key in keys] for rank, tensors in by_rank.items()}


def _has_unreduced(local: _Payload, reduced: _Payload) -> bool:
    pairs = zip(local, reduced, strict=True)
    return any(before.norm and before.hash == after.hash for before, after in pairs)
