"""Two ranks that should do the same, call by call and bit for bit."""

import math
from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.compare.align import aligned, calls_by_step
from ranktrace._analyzer.compare.calls import COMPARED_KINDS, compare_call, numbered
from ranktrace._analyzer.diff.result import DiffResult, Divergence, RankEvent
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import dropped_from
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, Kind


def common_steps(ours: Rank, theirs: Rank) -> range:
    """Tails correspond only when both programs ended there."""
    same_end = ours.step_count == theirs.step_count and ours.ended_well and theirs.ended_well
    return range(min(ours.step_count, theirs.step_count) + same_end)


def common_kinds(ours: Rank, theirs: Rank) -> frozenset[Kind]:
    """Submodules and ops count only if both recorded the same ones, and still have them."""
    depths = [(r.settings.level, r.settings.steps, r.settings.match) for r in (ours, theirs)]
    is_thinned = any("detail" in dropped_from(rank) for rank in (ours, theirs))
    return (
        COMPARED_KINDS | DEEP_KINDS if depths[0] == depths[1] and not is_thinned else COMPARED_KINDS
    )


def compare_pair(comparison: DiffResult, ours: Rank, theirs: Rank) -> None:
    if not (steps := common_steps(ours, theirs)):
        return
    last = ours.steps[steps[-1]].last
    until = last.last_seq if last else math.inf
    extra: list[Event] = []
    before: Event | None = None
    for call, other in _pairs(ours, theirs, steps):
        if call is None:
            extra += [other] if other else []
            continue
        _add_extra(comparison, ours, theirs, call, extra)
        if other is None:
            comparison.add_calls(ours.number, call, "called", "not called")
        else:
            with comparison.against(RankEvent(theirs, other)):
                compare_call(comparison, ours.number, call, other, until, (ours, theirs))
        before = call
    if before:
        _add_extra(comparison, ours, theirs, before, extra)


def _pairs(ours: Rank, theirs: Rank, steps: range) -> Iterator[tuple[Event | None, Event | None]]:
    """If both make the same calls, the n-th of a kind is the n-th, in whichever step it falls."""
    kinds = common_kinds(ours, theirs)
    a, b = ({k: e for k, e in numbered(r, kinds) if e.step in steps} for r in (ours, theirs))
    if Counter(key[:2] for key in a) == Counter(key[:2] for key in b):
        yield from ((call, b[key]) for key, call in a.items())
        return
    calls = [calls_by_step(rank, kinds) for rank in (ours, theirs)]
    for step in steps:
        yield from aligned(calls[0][step], calls[1][step])


def _add_extra(
    comparison: DiffResult, ours: Rank, theirs: Rank, at: Event, extra: list[Event]
) -> None:
    """The first of the calls that only they make before ours."""
    for call in extra[:1]:
        name, values = f"{call.kind} {call.subject}".strip(), ("not called", "called")
        other = RankEvent(theirs, call)
        comparison.divergences.append(
            Divergence(ours.number, at, "", name, math.nan, None, values, other, 1, dated=call.step)
        )
    extra.clear()
