"""Compares the collectives of the ranks of one run: their order, arguments and results."""

from collections.abc import Hashable, Iterator, Mapping

from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.compare.divergence import (
    ComparisonSite,
    Divergence,
    Observation,
    RankEvent,
    counted_times,
)
from ranktrace._analyzer.distributed.collectives import (
    SAME_RESULT_FOR_ALL,
    CollectiveSequence,
    collective_signature,
    describe_collective,
    match_collectives,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Role


def compare_collectives(
    run: Run, ranks: Mapping[int, Rank], times: Mapping[Hashable, int]
) -> Iterator[Observation]:
    """Compare `ranks` in each process group. `times` says for how many groups each one stands."""
    for sequence in match_collectives(run):
        if sequence.is_point_to_point:
            continue
        in_group = set(sequence.members)
        members = {number: rank for number, rank in ranks.items() if number in in_group}
        if len(members) > 1:
            observations = _compare_group(sequence, members)
            yield from counted_times(times.get(sequence.group_key, 1), observations)


def _compare_group(
    sequence: CollectiveSequence, members: Mapping[int, Rank]
) -> Iterator[Observation]:
    """Compare a group's collectives, up to the first at which its members are out of step."""
    group = sequence.group_key
    for collective in sequence:
        calls = collective.calls
        present = [number for number in members if number in calls]
        if not present:
            return
        site = ComparisonSite(present[0], calls[present[0]], peers=calls, unit=group)
        if divergence := _out_of_step(site, calls, members):
            yield divergence
            return
        if len(present) == 1:
            return
        if site.event.subject in SAME_RESULT_FOR_ALL:
            yield from _compare_results(calls, members, group)


def _out_of_step(
    site: ComparisonSite, calls: Mapping[int, Event], members: Mapping[int, Rank]
) -> Divergence | None:
    """Return a divergence if a member does not make the call at `site`, with its arguments."""
    ours = site.event
    signature = collective_signature(ours)
    for number, rank in members.items():
        theirs = calls.get(number)
        if theirs is None or theirs is ours or collective_signature(theirs) == signature:
            continue
        site = site._replace(other=RankEvent(rank, theirs))
        if theirs.subject != ours.subject:
            return site.call_divergence(ours.subject, theirs.subject)
        return site.call_divergence(describe_collective(ours), describe_collective(theirs))
    for number, rank in members.items():
        # A rank that was killed may just not have got there. One that ended well never will.
        if number not in calls and rank.exit and rank.ended_well:
            site = site._replace(other=RankEvent(rank, rank.exit))
            return site.call_divergence("called", "not called")
    return None


def _compare_results(
    calls: Mapping[int, Event], members: Mapping[int, Rank], group: Hashable
) -> Iterator[Observation]:
    """Compare the lowest member's result with the first other one, if there is any."""
    results = {}
    for number in members:
        if number in calls and (readings := calls[number].readings_of(Role.RECEIVED)):
            results[number] = readings[0]
    if len(results) < 2:
        return
    lowest, *others = results
    differing = [number for number in others if results[number].rollup != results[lowest].rollup]
    chosen = (differing or others)[0]
    other = RankEvent(members[chosen], calls[chosen])
    site = ComparisonSite(lowest, calls[lowest], other, calls, group)
    yield from site.observe_tensors(
        Role.RECEIVED, compare_readings(results[lowest], results[chosen])
    )
