"""Says which ranks agree at the first divergence, and which is at fault if the trace can tell."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.divergence import CALL, Divergence
from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of, sum_tolerance
from ranktrace._analyzer.compare.unsharded import single_element_change
from ranktrace._analyzer.diff.explain.blame_evidence import (
    BlameEvidence,
    find_tensor,
    gather_evidence,
)
from ranktrace._analyzer.diff.explain.first_tensor import tensor_name
from ranktrace._analyzer.diff.result import DivergenceExplanation
from ranktrace._analyzer.diff.sampling.one_run import RankSample
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

# A rank stands out if it is this many times as far off as the best one.
_STANDS_OUT = 3
# Rounding has few outliers, so a result that is off by a fraction of a sum's tolerance stands out
# already. The fraction is larger for 16-bit formats, whose tolerances are above the last constant.
_FRACTION_OF_FINE_TOLERANCE = 1 / 100
_FRACTION_OF_COARSE_TOLERANCE = 1 / 5
_COARSE_TOLERANCE = 1e-3

# What a collective's payload may be, in the user's terms.
_PAYLOAD_ROLES = (
    Role.LOCAL_GRADIENT,
    Role.GRADIENT,
    Role.APPLIED_GRADIENT,
    Role.WEIGHT,
    Role.BUFFER,
)

_EvidenceByRank = Mapping[int, BlameEvidence]


class _Suspicion(NamedTuple):
    ranks: list[int]
    reason: str


def assign_blame(
    explanation: DivergenceExplanation, sample: RankSample, compared_ranks: Sequence[int]
) -> DivergenceExplanation:
    """Add to an explanation which ranks agree, and which of the `compared_ranks` is at fault.

    The evidence comes from all ranks of the run, also where only two were compared.
    """
    first = explanation.divergence
    if first is None or not first.peers:
        return explanation
    name = tensor_name(first)
    evidence = _evidence_of_all_ranks(first, name, sample)
    values = _values_by_rank(first, evidence, sample)
    ranks_by_value: dict[Hashable, list[int]] = {}
    for number, value in values.items():
        ranks_by_value.setdefault(value, []).append(number)
    groups = sorted(ranks_by_value.values(), key=len, reverse=True)

    blame: list[int] = []
    remarks = list(explanation.remarks)
    for suspects, reason in _suspicions(first, evidence, values):
        if 0 < len(suspects) < len(values):
            blame = sorted(set(suspects).intersection(compared_ranks))
            if blame:
                remarks.append(f"Suspect {span_of_ranks(blame)}: {reason}.")
            break

    carried = []
    if first.kind == "collective":
        carried = _names_in_payload(sample.read.ranks[first.rank], first.event, name)
    return replace(explanation, groups=groups, blame=blame, remarks=remarks, carried=carried)


def _evidence_of_all_ranks(first: Divergence, name: str, sample: RankSample) -> _EvidenceByRank:
    """Gather the evidence, also of the ranks of a large run that the diff did not read.

    An unread rank that had the same values as a read one is taken to vote like it, and is read only
    if there is no majority.
    """
    peers, ranks, unread = first.peers or {}, sample.read.ranks, sample.unread_peers(first)
    gather = partial(gather_evidence, first.role, name)
    evidence = {}
    for number, event in peers.items():
        if first.values and "skipped" in first.values:
            evidence[number] = BlameEvidence(ranks[number].steps[event.step].ending)
        else:
            evidence[number] = gather(ranks[number], event)
    if first.role == CALL:  # each unread rank made the same calls as one that was read
        evidence |= {number: evidence[peer.like] for number, peer in unread.items()}
        return dict(sorted(evidence.items()))

    def read_on_workers(numbers: list[int]) -> dict[int, BlameEvidence]:
        return sample.ask(gather, {n: (unread[n].like, peers[unread[n].like]) for n in numbers})

    assumed = {n: evidence[peer.same] for n, peer in unread.items() if peer.same is not None}
    evidence |= assumed | read_on_workers([number for number in unread if number not in assumed])
    if not minority_ranks(_values_by_rank(first, evidence, sample)):
        evidence |= read_on_workers(list(assumed))
    return dict(sorted(evidence.items()))


def _values_by_rank(
    first: Divergence, evidence: _EvidenceByRank, sample: RankSample
) -> dict[int, Hashable]:
    values = {number: each.value for number, each in evidence.items()}
    if first.values == ("called", "not called"):
        for member in sample.read.ranks[first.rank].group_of(first.event):
            if member in sample.whole.ranks:
                values.setdefault(member, None)
    if first.role == Role.RECEIVED:  # a rank whose result was not read has no vote
        return {number: value for number, value in values.items() if value is not None}
    return values


def _suspicions(
    first: Divergence, evidence: _EvidenceByRank, values: Mapping[int, Hashable]
) -> Iterator[_Suspicion]:
    """Yield the ranks that each argument points to, the strongest argument first."""
    yield _Suspicion(minority_ranks(values), "the other ranks agree")
    skipping = [number for number, value in values.items() if value == StepEnding.SKIPPED]
    yield _Suspicion(skipping, "it skipped the update")

    tensors = {number: each.tensor for number, each in evidence.items() if each.tensor}
    if len(tensors) < len(evidence):
        return
    if first.role == Role.UPDATED_WEIGHT:
        reason = "one element moved far more than the update explains"
        yield _Suspicion(_ranks_with_outsized_move(evidence), reason)
        return
    shared = frozenset.intersection(*(each.earlier_hashes for each in evidence.values()))
    if first.event.subject == "broadcast":
        shared = shared.union(*(each.sent_hashes for each in evidence.values()))
    changed = [number for number, tensor in tensors.items() if tensor.hash not in shared]
    yield _Suspicion(changed, "all ranks had the same value, and it changed only there")
    reason = "its value is not what the ranks' inputs add up to"
    yield _Suspicion(_ranks_with_wrong_sum(evidence, tensors), reason)


def _ranks_with_wrong_sum(
    evidence: _EvidenceByRank, results: Mapping[int, RecordedTensor]
) -> list[int]:
    """Sketches are linear, so they show whose result is a multiple of the sum of what went in."""
    summands = [each.summand for each in evidence.values() if each.summand]
    tolerance = sum_tolerance(summands)
    if len(summands) < len(evidence) or tolerance is None:
        return []
    total = np.sum([sketch_of([summand]) for summand in summands], axis=0)
    residuals = {}
    for number, result in results.items():
        fit = fit_factor(sketch_of([result]), total) if result.is_finite else None
        residuals[number] = fit.residual if fit else math.inf
    best = min(residuals.values())
    if best > tolerance:
        return []
    is_coarse = tolerance >= _COARSE_TOLERANCE
    fraction = _FRACTION_OF_COARSE_TOLERANCE if is_coarse else _FRACTION_OF_FINE_TOLERANCE
    limit = max(_STANDS_OUT * best, fraction * tolerance)
    return [number for number, residual in residuals.items() if residual > limit]


def _ranks_with_outsized_move(evidence: _EvidenceByRank) -> list[int]:
    """If a weight differs in one element, suspect the ranks on which it moved far the most."""
    moves = {number: each.move for number, each in evidence.items() if each.move}
    if len(moves) < len(evidence):
        return []
    if not_finite := [number for number, move in moves.items() if math.isnan(move.size)]:
        return not_finite
    lowest, *others = moves.values()
    if not any(single_element_change(lowest.result, other.result) for other in others):
        return []
    smallest = min(move.size for move in moves.values())
    return [number for number, move in moves.items() if move.size > _STANDS_OUT * smallest]


def _names_in_payload(rank: Rank, collective: Event, name: str) -> list[str]:
    """Return the gradients, weights or buffers of the step that have the bits of the payload."""
    payloads = [find_tensor(collective, role, name) for role in (Role.SENT, Role.RECEIVED)]
    payload_hashes = {tensor.hash for tensor in payloads if tensor}
    names: list[str] = []
    for event in rank.steps[collective.step].events:
        for role in _PAYLOAD_ROLES:
            hashes = event.column(role, "hash")
            names += [key[1] for key in hashes if hashes[key] in payload_hashes]
    return list(dict.fromkeys(names))
