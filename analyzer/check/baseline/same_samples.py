"""Tells whether inputs that differ between two runs were made from the same samples.

If they were, the preprocessing has changed, which is a finding. If not, the runs merely have other
data. The search for the first divergence asks this.
"""

import math
from collections import defaultdict

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# A few consecutive calls are compared, so that one chance resemblance decides nothing.
_CALLS_COMPARED = 3
# Rearranging a tensor's elements changes its norm by rounding only.
_NORM_TOLERANCE = 1e-6
# Equal norms are evidence only if the norms of consecutive batches differ by far more than that.
_MIN_NORM_VARIATION = 1000 * _NORM_TOLERANCE
# A batch must resemble its counterpart much more than it resembles the next batch of its own run.
_MAX_RELATIVE_RESIDUAL = 0.4

_TensorSeries = dict[
    tuple[Role, str], list[RecordedTensor]
]  # by role and name, in the order of calls


def have_same_samples(
    current: MatchedRank, good: MatchedRank, call: Event, good_call: Event
) -> bool:
    """Return whether two forward passes with different inputs were fed from the same samples.

    Some tensor of the inputs or the batch must change from batch to batch, and be equal, rearranged
    or nearly proportional between the runs.
    """
    good_series = _tensor_series(good, good_call)
    for key, tensors in _tensor_series(current, call).items():
        if key in good_series and _hold_same_samples(tensors, good_series[key]):
            return True
    return False


def _tensor_series(matched: MatchedRank, call: Event) -> _TensorSeries:
    """Return the tensors of a forward pass and of its batch, each with those of the next ones."""
    forwards = [f for f in matched.forwards if f.seq >= call.seq and f.stack == call.stack]
    series: _TensorSeries = defaultdict(list)
    for role, events in ((Role.INPUT, forwards), (Role.BATCH, _batches_from(matched.rank, call))):
        for event in events[:_CALLS_COMPARED]:
            for (_, name), tensor in event.tensors(role).items():
                series[role, name].append(tensor)
    return series


def _batches_from(rank: Rank, call: Event) -> list[Event]:
    """Return the batch that fed a forward pass, and the later batches of the same loader."""
    first = rank.steps[call.step].last_before(call, Kind.BATCH)
    if first is None:
        return []
    later = [batch for batch in rank.of_kind(Kind.BATCH) if batch.seq >= first.seq]
    return [batch for batch in later if batch.succeeded and batch.subject == first.subject]


def _hold_same_samples(current: list[RecordedTensor], good: list[RecordedTensor]) -> bool:
    count = min(len(current), len(good))
    current = current[:count]
    good = good[:count]
    hashes = [tensor.hash for tensor in current]
    if len(set(hashes)) < 2:
        return False  # a constant, such as a mask, says nothing about the samples
    if hashes == [tensor.hash for tensor in good]:
        return True
    return _are_rearranged(current, good) or _are_nearly_proportional(current, good)


def _are_rearranged(current: list[RecordedTensor], good: list[RecordedTensor]) -> bool:
    norms = [tensor.norm for tensor in current]
    if math.isclose(min(norms), max(norms), rel_tol=_MIN_NORM_VARIATION):
        return False
    pairs = zip(norms, good, strict=True)
    return all(math.isclose(norm, other.norm, rel_tol=_NORM_TOLERANCE) for norm, other in pairs)


def _are_nearly_proportional(current: list[RecordedTensor], good: list[RecordedTensor]) -> bool:
    between_batches = fit_factor(sketch_of([current[0]]), sketch_of([current[1]]))
    if between_batches is None:
        return False
    limit = _MAX_RELATIVE_RESIDUAL * between_batches.residual
    for tensor, other in zip(current, good, strict=True):
        between_runs = fit_factor(sketch_of([tensor]), sketch_of([other]))
        if between_runs is None or between_runs.residual >= limit:
            return False
    return True
