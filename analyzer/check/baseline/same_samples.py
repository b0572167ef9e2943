"""Tells whether inputs that differ were made of the same samples, or of other data."""

import math

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_CALLS = 3
_SAME_NORM, _MUCH_CLOSER = 1e-6, 0.4


def have_same_samples(ours: MatchedRank, theirs: MatchedRank, call: Event, other: Event) -> bool:
    """Something that changes from batch to batch must be equal, rearranged or nearly in scale."""
    series = [_from(side, event) for side, event in ((ours, call), (theirs, other))]
    return any(
        _is_akin(own, series[1][name]) for name, own in series[0].items() if name in series[1]
    )


def _from(side: MatchedRank, call: Event) -> dict[tuple[str, str], list[RecordedTensor]]:
    """The tensors of a call and its batch, each with those of the next ones."""
    forwards = [e for e in side.forwards if e.seq >= call.seq and e.stack == call.stack]
    found = [(Role.INPUT, forwards[:_CALLS])]
    if batch := side.rank.steps[call.step].last_before(call, Kind.BATCH):
        later = (e for e in side.events(Kind.BATCH) if e.seq >= batch.seq and e.succeeded)
        found.append((Role.BATCH, [e for e in later if e.subject == batch.subject][:_CALLS]))
    series: dict[tuple[str, str], list[RecordedTensor]] = {}
    for role, events in found:
        for event in events:
            for (_, name), tensor in event.tensors(role).items():
                series.setdefault((role, name), []).append(tensor)
    return series


def _is_akin(ours: list[RecordedTensor], theirs: list[RecordedTensor]) -> bool:
    pairs = list(zip(ours, theirs, strict=False))
    if len({a.hash for a, _ in pairs}) < 2:
        return False
    if all(a.hash == b.hash for a, b in pairs):
        return True
    norms = [a.norm for a, _ in pairs]
    if not math.isclose(min(norms), max(norms), rel_tol=1000 * _SAME_NORM) and all(
        math.isclose(a.norm, b.norm, rel_tol=_SAME_NORM) for a, b in pairs
    ):
        return True
    across = [fit_factor(sketch_of([a]), sketch_of([b])) for a, b in pairs]
    within = fit_factor(sketch_of(ours[:1]), sketch_of(ours[1:2]))
    return within is not None and all(
        each and each.residual < _MUCH_CLOSER * within.residual for each in across
    )
