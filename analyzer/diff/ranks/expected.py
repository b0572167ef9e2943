"""For `trace diff --all`: lists what differs between two ranks of a run and is allowed to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ranktrace._analyzer.compare.align import AS_TEXT_DIFF, align
from ranktrace._analyzer.compare.calls import COMPARED_KINDS
from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.compare.divergence import kind_of_role
from ranktrace._analyzer.diff.call_order import call_hunks, calls_by_step
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.sections import ExpectedDifference
from ranktrace._analyzer.distributed.collectives import SAME_RESULT_FOR_ALL
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Role

_OWN_DATA = "they follow from each rank's own data"
_NOT_SHARED = "the ranks hold different shards or models"
# Why the values of each role may differ, in the order in which they are listed.
_REASONS: dict[str, str] = {
    Role.BATCH: "each rank has its own data",
    Role.INPUT: "each rank has its own data",
    Role.RNG_BEFORE: "each rank has its own generators",
    Role.OUTPUT: _OWN_DATA,
    Role.LOSS: _OWN_DATA,
    Role.LOGGED: _OWN_DATA,
    Role.BUFFER: "nothing promises that buffers agree",
    Role.LOCAL_GRADIENT: "they are not reduced yet",
    Role.SENT: "each rank sends its own share",
    Role.RECEIVED: "each rank receives its own share",
    Role.APPLIED_GRADIENT: _NOT_SHARED,
    Role.UPDATED_WEIGHT: _NOT_SHARED,
}
# Where the kind of a role would not tell it from another in the list.
_LABELS: dict[str, str] = {
    Role.LOCAL_GRADIENT: "local gradient",
    Role.SENT: "sent",
    Role.RECEIVED: "received",
}


class _UnequalReadings(NamedTuple):
    ours: Reading
    theirs: Reading


def with_expected_differences(result: DiffResult, run: Run) -> DiffResult:
    """Add the expected differences to a result, and the differing calls of every step.

    They are those of the two ranks of the first divergence, or else of the two lowest.
    """
    first = result.first
    if first and first.other:
        ours, theirs = run.ranks[first.rank], run.ranks[first.other.rank.number]
    else:
        ours, theirs = run.ranks[result.ranks[0]], run.ranks[result.ranks[1]]
    steps = range(min(ours.step_count, theirs.step_count) + 1)
    reported = {(divergence.step, divergence.role) for divergence in result.divergences}

    our_calls = calls_by_step(ours, COMPARED_KINDS)
    their_calls = calls_by_step(theirs, COMPARED_KINDS)
    by_role: dict[str, dict[int, _UnequalReadings]] = defaultdict(dict)  # the first of each step
    for step in steps:
        for call, other in align(our_calls[step], their_calls[step], AS_TEXT_DIFF):
            if call is None or other is None:
                continue
            for unequal in _unequal_readings(call, other):
                if (step, unequal.ours.role) not in reported:
                    by_role[unequal.ours.role].setdefault(step, unequal)

    expected = [_summarise(role, by_role[role]) for role in _REASONS if role in by_role]
    return replace(result, order=call_hunks(ours, theirs, COMPARED_KINDS, steps), expected=expected)


def _unequal_readings(call: Event, other: Event) -> Iterator[_UnequalReadings]:
    """Yield the readings of two calls that differ and are allowed to."""
    for role in dict.fromkeys(reading.role for reading in call.readings):
        must_agree = role == Role.RECEIVED and call.subject in SAME_RESULT_FOR_ALL
        if must_agree or role not in _REASONS:
            continue
        for ours, theirs in zip(call.readings_of(role), other.readings_of(role), strict=False):
            if ours.rollup != theirs.rollup:
                yield _UnequalReadings(ours, theirs)


def _summarise(role: str, by_step: dict[int, _UnequalReadings]) -> ExpectedDifference:
    first_step = min(by_step)
    distance = compare_readings(*by_step[first_step]).distance
    label = _LABELS.get(role, kind_of_role(role))
    return ExpectedDifference(label, first_step, len(by_step), distance, _REASONS[role])
