"""The collectives of ranks in one run: their order, and the results that all should get."""

from collections.abc import Hashable, Mapping
from itertools import zip_longest

from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.diff.result import DiffResult, RankEvent
from ranktrace._analyzer.diff.sections import ProcessGroupKey
from ranktrace._analyzer.distributed.collectives import SAME_RESULT_FOR_ALL, calls_by_group
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Role


def compare_collectives(
    comparison: DiffResult, run: Run, ranks: Mapping[int, Rank], times: Mapping[Hashable, int]
) -> None:
    for group, sequences in _by_group(run).items():
        wanted = set(group.ranks)
        if len(among := [number for number in ranks if number in wanted]) < 2:
            continue
        with comparison.within(group, times.get(group, 1)):
            for row in zip_longest(*sequences.values()):
                calls = {number: call for number, call in zip(sequences, row, strict=True) if call}
                if not _are_in_step(comparison, ranks, calls, among):
                    break
                _compare_results(comparison, ranks, calls, among)


def _by_group(run: Run) -> dict[ProcessGroupKey, dict[int, list[Event]]]:
    """The calls of each member."""
    found: dict[ProcessGroupKey, dict[int, list[Event]]] = {}
    for rank in run.ranks.values():
        for label, calls in calls_by_group(rank).items():
            found.setdefault(ProcessGroupKey(label, rank.group_of(calls[0])), {})[rank.number] = (
                calls
            )
    return found


def _are_in_step(
    comparison: DiffResult, ranks: Mapping[int, Rank], calls: Mapping[int, Event], among: list[int]
) -> bool:
    """A rank that was killed may just not have got there. One that ended well never will."""
    if not (present := [number for number in among if number in calls]):
        return False
    a, call = present[0], calls[present[0]]
    for b in present[1:]:
        if calls[b].subject != call.subject:
            with comparison.against(RankEvent(ranks[b], calls[b]), calls):
                comparison.add_calls(a, call, call.subject, calls[b].subject)
            return False
    for b in (number for number in among if number not in calls):
        if (ending := ranks[b].exit) and ranks[b].ended_well:
            with comparison.against(RankEvent(ranks[b], ending), calls):
                comparison.add_calls(a, call, "called", "not called")
            return False
    return len(present) > 1


def _compare_results(
    comparison: DiffResult, ranks: Mapping[int, Rank], calls: Mapping[int, Event], among: list[int]
) -> None:
    results = {
        number: found[0]
        for number in among
        if number in calls and calls[number].subject in SAME_RESULT_FOR_ALL
        if (found := calls[number].readings_of(Role.RECEIVED))
    }
    if len(results) > 1:
        a, *others = results
        b = next((b for b in others if results[b].rollup != results[a].rollup), others[0])
        tensors = compare_readings(results[a], results[b])
        with comparison.against(RankEvent(ranks[b], calls[b]), calls):
            comparison.add_tensors(a, calls[a], Role.RECEIVED, tensors)
