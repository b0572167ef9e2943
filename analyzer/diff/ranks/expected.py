"""For `--all`: what differs between the ranks of a run, and may."""

from collections import defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.compare.align import aligned, calls_by_step, hunks
from ranktrace._analyzer.compare.calls import COMPARED_KINDS
from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.diff.result import DiffResult, kind_of_role
from ranktrace._analyzer.diff.sections import ExpectedDifference
from ranktrace._analyzer.distributed.collectives import SAME_RESULT_FOR_ALL
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Role

_OWN_DATA = "they follow from each rank's own data"
_NOT_SHARED = "the ranks hold different shards or models"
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
_NAMES: dict[str, str] = {
    Role.LOCAL_GRADIENT: "local gradient",
    Role.SENT: "sent",
    Role.RECEIVED: "received",
}


def list_expected(comparison: DiffResult, ours: Rank, theirs: Rank) -> None:
    steps = range(min(ours.step_count, theirs.step_count) + 1)
    comparison.order = hunks(ours, theirs, COMPARED_KINDS, steps)
    counted = {(each.step, each.role) for each in comparison.divergences}
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for step, role, distance in _differences(ours, theirs, steps):
        if (step, role) not in counted:
            found[role].setdefault(step, distance)
    for role in (role for role in _REASONS if role in found):
        (step, distance), name = (
            next(iter(found[role].items())),
            _NAMES.get(role, kind_of_role(role)),
        )
        comparison.expected.append(
            ExpectedDifference(name, step, len(found[role]), distance, _REASONS[role])
        )


def _differences(ours: Rank, theirs: Rank, steps: range) -> Iterator[tuple[int, str, float]]:
    calls = [calls_by_step(rank, COMPARED_KINDS) for rank in (ours, theirs)]
    measured: set[str] = set()
    for step in steps:
        for call, other in aligned(calls[0][step], calls[1][step]):
            if not (call and other):
                continue
            for role in dict.fromkeys(reading.role for reading in call.readings):
                is_due = role == Role.RECEIVED and call.subject in SAME_RESULT_FOR_ALL
                pairs = zip(call.readings_of(role), other.readings_of(role), strict=False)
                unequal = [(a, b) for a, b in pairs if a.rollup != b.rollup]
                if unequal and role in _REASONS and not is_due:
                    distance = 0.0 if role in measured else compare_readings(*unequal[0]).distance
                    measured.add(role)
                    yield step, role, distance
