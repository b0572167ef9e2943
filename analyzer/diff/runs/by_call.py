"""Compares two runs whose ranks do what their namesakes do, call by call and bit for bit."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ranktrace._analyzer.compare.align import AS_TEXT_DIFF, BY_OCCURRENCE, EditKind, align
from ranktrace._analyzer.compare.calls import comparable_calls, compare_calls, compare_plain_values
from ranktrace._analyzer.compare.divergence import (
    CALL,
    ComparisonSite,
    Divergence,
    Observation,
    RankEvent,
    call_label,
    counted_times,
)
from ranktrace._analyzer.diff.call_order import calls_by_step, common_kinds
from ranktrace._analyzer.diff.layouts.step_view import RunScope
from ranktrace._analyzer.diff.sections import CallEdit, CallHunk
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role


def rank_pairs(ours: RunScope, theirs: RunScope) -> list[tuple[Rank, Rank]]:
    """Pair each rank with its namesake, or the two ranks that the user has named."""
    if ours.is_one_rank:
        return [(ours.ranks[0], theirs.ranks[0])]
    namesakes = {rank.number: rank for rank in theirs.ranks}
    return [(rank, namesakes[rank.number]) for rank in ours.ranks if rank.number in namesakes]


def common_steps(ours: Rank, theirs: Rank) -> range:
    """Return the steps to compare. What follows the last one counts only if both ended there."""
    count = min(ours.step_count, theirs.step_count)
    if ours.step_count == theirs.step_count and ours.ended_well and theirs.ended_well:
        count += 1
    return range(count)


def compare_by_call(
    pairs: Sequence[tuple[Rank, Rank]], times: Mapping[int, int]
) -> Iterator[Observation]:
    """Compare pairs of ranks. `times` says for how many ranks of a large run each one stands."""
    for ours, theirs in pairs:
        yield from counted_times(times.get(ours.number, 1), _compare_ranks(ours, theirs))


def _compare_ranks(ours: Rank, theirs: Rank) -> Iterator[Observation]:
    steps = common_steps(ours, theirs)
    if not steps:
        return
    last = ours.steps[steps[-1]].last
    until = last.last_seq if last else math.inf
    # A divergence needs an event of our side. So of several calls in a row that only they make,
    # the first is reported at our next call, or in the end at our last.
    extra: RankEvent | None = None
    latest: Event | None = None
    for call, other in _align_ranks(ours, theirs, steps):
        if call is None:
            assert other is not None
            extra = extra or RankEvent(theirs, other)
            continue
        if extra:
            yield _extra_call(ours, call, extra)
            extra = None
        if other is None:
            yield ComparisonSite(ours.number, call).call_divergence("called", "not called")
        else:
            our_call, their_call = RankEvent(ours, call), RankEvent(theirs, other)
            yield from compare_calls(our_call, their_call, until, complete_weights=True)
        latest = call
    if extra and latest:
        yield _extra_call(ours, latest, extra)


def _align_ranks(
    ours: Rank, theirs: Rank, steps: range
) -> Iterator[tuple[Event | None, Event | None]]:
    kinds = common_kinds(ours, theirs)
    our_calls = [call for call in comparable_calls(ours, kinds) if call.step in steps]
    their_calls = [call for call in comparable_calls(theirs, kinds) if call.step in steps]
    if Counter(map(BY_OCCURRENCE.key, our_calls)) == Counter(map(BY_OCCURRENCE.key, their_calls)):
        yield from align(our_calls, their_calls, BY_OCCURRENCE)
        return
    ours_by_step, theirs_by_step = calls_by_step(ours, kinds), calls_by_step(theirs, kinds)
    for step in steps:
        yield from align(ours_by_step[step], theirs_by_step[step], AS_TEXT_DIFF)


def _extra_call(ours: Rank, nearest: Event, extra: RankEvent) -> Divergence:
    return Divergence(
        ours.number,
        nearest,
        CALL,
        call_label(extra.event),
        values=("not called", "called"),
        other=extra,
        side=1,
        step_override=extra.event.step,
    )


def compare_plain_batch(first: Divergence, rank: Rank) -> Iterator[Observation]:
    """If an input or a loss is the first to differ, compare the strings and numbers of its batch.

    They explain a difference in what the training loop has made of the batch.
    """
    if first.other is None or first.role not in (Role.INPUT, Role.LOSS):
        return
    their_rank, their_call = first.other
    ours = rank.steps[first.event.step].last_before(first.event, Kind.BATCH)
    theirs = their_rank.steps[their_call.step].last_before(their_call, Kind.BATCH)
    if ours and theirs:
        site = ComparisonSite(first.rank, ours, RankEvent(their_rank, theirs))
        yield from compare_plain_values(site, Role.PLAIN_BATCH, shown_as=Role.BATCH)


def moved_call_before(
    first: Divergence, hunks: Sequence[CallHunk], theirs: Rank
) -> Divergence | None:
    """Return a divergence for a call that has changed its place just before values differ.

    Elsewhere, calls that only changed places are harmless and do not count.
    """
    edits: list[CallEdit] = []
    for hunk in hunks:
        if hunk.steps[0] == first.step:
            edits += hunk.edits
    moves = [edit for edit in edits if edit.change in (EditKind.MOVED_FROM, EditKind.MOVED_TO)]
    our_moved = [edit.event for edit in moves if edit.change == EditKind.MOVED_FROM]
    their_moved = [edit.event for edit in moves if edit.change == EditKind.MOVED_TO]
    if not our_moved:
        return None
    call = our_moved[0]
    if call.seq >= first.order.seq or call.kind == Kind.COLLECTIVE:
        return None
    counterparts = [other for other in their_moved if other.name == call.name]
    site = ComparisonSite(first.rank, call, RankEvent(theirs, counterparts[0]))
    if moves[0].change == EditKind.MOVED_FROM:
        divergence = site.call_divergence("called earlier", "called later")
    else:
        divergence = site.call_divergence("called later", "called earlier")
    return replace(divergence, side=1)
