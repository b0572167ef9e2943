"""Tells whether inputs that differ were made of the same samples, or of other data."""

import math

from ranktrace._analyzer.baseline.side import Side
from ranktrace._analyzer.events import Event
from ranktrace._analyzer.sketches import fit, sketch_of
from ranktrace._tracer.format.reader import Tensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_CALLS = 3
_SAME_NORM, _MUCH_CLOSER = 1e-6, 0.4


def are_the_same(ours: Side, theirs: Side, call: Event, other: Event) -> bool:
    """Something that changes from batch to batch must be equal, rearranged or nearly in scale."""
    series = [_from(side, event) for side, event in ((ours, call), (theirs, other))]
    return any(
        _is_akin(own, series[1][name]) for name, own in series[0].items() if name in series[1]
    )


def _from(side: Side, call: Event) -> dict[tuple[str, str], list[Tensor]]:
    """The tensors of a call and its batch, each with those of the next ones."""
    forwards = [e for e in side.forwards if e.seq >= call.seq and e.stack == call.stack]
    found = [(Role.INPUT, forwards[:_CALLS])]
    if batch := side.rank.steps[call.step].last_before(call, Kind.BATCH):
        later = (e for e in side.events(Kind.BATCH) if e.seq >= batch.seq and e.succeeded)
        found.append((Role.BATCH, [e for e in later if e.subject == batch.subject][:_CALLS]))
    series: dict[tuple[str, str], list[Tensor]] = {}
    for role, events in found:
        for event in events:
            for (_, name), tensor in event.tensors(role).items():
                series.setdefault((role, name), []).append(tensor)
    return series


def _is_akin(ours: list[Tensor], theirs: list[Tensor]) -> bool:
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
    across = [fit(sketch_of([a]), sketch_of([b])) for a, b in pairs]
    within = fit(sketch_of(ours[:1]), sketch_of(ours[1:2]))
    return within is not None and all(
        each and each.residual < _MUCH_CLOSER * within.residual for each in across
    )
