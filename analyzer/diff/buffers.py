"""The buffers of replicas. Nothing promises that they agree, so the trace must show it."""

import math
from collections.abc import Sequence

from ranktrace._analyzer.collectives import SAME_RESULT_FOR_ALL
from ranktrace._analyzer.diff.closer import lone_change
from ranktrace._analyzer.diff.comparison import Comparison, Place
from ranktrace._analyzer.diff.precision import BITS
from ranktrace._analyzer.diff.wholes import Whole, as_read
from ranktrace._analyzer.differences import difference
from ranktrace._analyzer.models import running_statistics
from ranktrace._analyzer.replicas.moments import Moment, Sighting
from ranktrace._tracer.format.vocabulary import Kind, Role

_READ_WITH: dict[str, Role] = {Role.WEIGHT: Role.BUFFER, Role.UPDATED_WEIGHT: Role.UPDATED_BUFFER}


def compare_buffers(comparison: Comparison, moments: Sequence[tuple[Moment, list[int]]]) -> None:
    """Each moment comes with the ranks to compare. A buffer is judged when it first differs."""
    earlier: list[Sighting] = []
    judged: set[str] = set()
    for moment, numbers in moments:
        role = _READ_WITH.get(moment.role)
        ours = moment.sightings[numbers[0]]
        readings = ours.event.read_as(role, ours.reading.owner) if role else []
        if not role or not readings or ours.event.kind == Kind.EXIT:
            continue
        if not earlier:
            judged |= running_statistics(ours.rank, ours.reading.owner)
        if len(judged) >= sum(reading.count for reading in readings):
            return
        for theirs in (moment.sightings[number] for number in numbers[1:]):
            if theirs.event.rollups(role) == ours.event.rollups(role):
                continue
            a, b = _buffers(ours), _buffers(theirs)
            names = [n for n in a if n in b and n not in judged and a[n].hashes != b[n].hashes]
            judged.update(names)
            if shared := [n for n in names if _is_shared(n, (a[n], b[n]), earlier)]:
                tensors = difference(*({n: w[n].pieces[0].tensor for n in shared} for w in (a, b)))
                events = {number: each.event for number, each in moment.sightings.items()}
                with comparison.against(Place(theirs.rank, theirs.event), events):
                    comparison.add_tensors(ours.rank.number, ours.event, role, tensors)
        earlier.append(ours)


def _buffers(sighting: Sighting) -> dict[str, Whole]:
    rank, event, reading = sighting
    return as_read(rank, event, _READ_WITH[reading.role], reading.owner)


def _is_shared(name: str, copies: tuple[Whole, Whole], earlier: Sequence[Sighting]) -> bool:
    """It is a collective's result, has changed alike before, or is a constant but for one element.

    Counters, meters and caches are each rank's own, though they may agree for a while.
    """
    ours, theirs = copies
    if ours.shape != theirs.shape or ours.dtype not in BITS or math.prod(ours.shape) < 2:
        return False
    now = {copy.pieces[0].tensor.hash for copy in copies if copy.norm}
    received = [_received_before(copy) for copy in copies]
    if now & received[0] & received[1]:
        return True
    seen = [found for sighting in earlier if (found := _buffers(sighting).get(name))]
    values = {each.pieces[0].tensor.hash for each in seen if each.shape == ours.shape}
    is_struck = bool(values & now) and lone_change(ours, theirs) is not None
    return len(values) > 2 or is_struck


def _received_before(buffer: Whole) -> set[int]:
    rank, event, reading, _ = buffer.pieces[0]
    return {
        value
        for call in rank.steps[event.step].of_kind(Kind.COLLECTIVE)
        if call.subject in SAME_RESULT_FOR_ALL and call.seq < event.position(reading.role)
        for value in call.column(Role.RECEIVED, "hash").values()
    }
