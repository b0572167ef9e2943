"""Strings and numbers in batches and inputs count as a difference once a tensor differs too.

By themselves they do not, because batches also carry temporary paths, ids and timings.
"""

from collections.abc import Mapping

from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.diff.result import DiffResult, RankEvent
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

_PLAIN = (Role.PLAIN_BATCH, Role.PLAIN_INPUT)
_DATA = (Role.BATCH, Role.INPUT, Role.SAMPLE)


def is_compared_directly(role: str, call: Event, other: Event) -> bool:
    """Release 0.1.0 found fewer tensors in a batch. That is no difference between two runs."""
    if role in _PLAIN:
        return False
    if role not in _DATA or ("unread" in call.outcome) == ("unread" in other.outcome):
        return True
    whole = Role.BATCH if role == Role.BATCH else Role.INPUT
    return _names(call, whole) == _names(other, whole)


def compare_plain_inputs(comparison: DiffResult, rank: int, call: Event, other: Event) -> None:
    """They explain a forward pass that makes another output of equal tensors."""
    if call.kind != Kind.FORWARD or call.rollups(Role.INPUT) != other.rollups(Role.INPUT):
        return
    if call.succeeded and call.rollups(Role.OUTPUT) != other.rollups(Role.OUTPUT):
        _compare(comparison, rank, call, other, Role.PLAIN_INPUT, Role.INPUT)


def compare_plain_batch(comparison: DiffResult, ranks: Mapping[int, Rank]) -> None:
    """It explains a first difference in what the loop has made of the batch."""
    first = comparison.first
    if first is None or first.other is None or first.role not in (Role.INPUT, Role.LOSS):
        return
    their_rank, their_call = first.other
    ours = ranks[first.rank].steps[first.event.step].last_before(first.event, Kind.BATCH)
    theirs = their_rank.steps[their_call.step].last_before(their_call, Kind.BATCH)
    if ours and theirs:
        with comparison.against(RankEvent(their_rank, theirs)):
            _compare(comparison, first.rank, ours, theirs, Role.PLAIN_BATCH, Role.BATCH)


def _compare(
    comparison: DiffResult, rank: int, call: Event, other: Event, role: Role, shown_as: Role
) -> None:
    for ours, theirs in zip(call.readings_of(role), other.readings_of(role), strict=False):
        comparison.add_tensors(rank, call, shown_as, compare_readings(ours, theirs))


def _names(call: Event, role: Role) -> list[tuple[int, int]]:
    return [
        (reading.count, reading.digest.contents.names_hash) for reading in call.readings_of(role)
    ]
