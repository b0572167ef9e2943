"""Holds a replay's trace against the recording, or against another replay, call by call."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import StrEnum

from ranktrace._analyzer.compare.calls import COMPARED_KINDS, compare_call, numbered
from ranktrace._analyzer.diff.result import DiffResult, Divergence
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import Start
from ranktrace._tracer.format.locations import users_line
from ranktrace._tracer.format.vocabulary import Kind, Role

# Rounding differences, as from a nondeterministic kernel, stay below this for some steps.
_CLOSE = 1e-3

_Key = tuple[str, str, int]


class Match(StrEnum):
    EXACT = "exact"
    CLOSE = "close"
    DIFFERENT = "different"


@dataclass(frozen=True)
class Verdict:
    match: Match
    comparison: DiffResult  # without the incidental differences
    incidental: list[Divergence]

    @property
    def distance(self) -> float:
        """The largest of any tensors read together. NaN if the calls differ too."""
        return _distance(self.comparison.divergences)


def judge(plan: ReplayPlan, start: Start, replayed: Run | None) -> Verdict:
    comparison = DiffResult(("the recording", "the replay"))
    for number, last in plan.last_calls.items():
        counterparts = _counterparts(replayed, start, number)
        for key, call in _calls(plan.run.ranks[number], start.boundary(number), last.last_seq):
            if (other := counterparts.get(key)) is None:
                comparison.add_calls(number, call, "called", "not called")
            else:
                compare_call(comparison, number, call, other, last.last_seq)
                if not _ends_alike(plan, call, other):
                    comparison.add_calls(number, call, _ending(call), _ending(other))
    incidental = [each for each in comparison.divergences if _is_incidental(each)]
    incidental = [each for each in incidental if not (start.is_alone and is_a_share(each))]
    excused = set(map(id, incidental))
    comparison.divergences = [each for each in comparison.divergences if id(each) not in excused]
    if not comparison.divergences:
        return Verdict(Match.EXACT, comparison, incidental)
    is_close = _distance(comparison.divergences) < _CLOSE
    return Verdict(Match.CLOSE if is_close else Match.DIFFERENT, comparison, incidental)


def first_disagreement(
    plan: ReplayPlan, start: Start, a: Run | None, b: Run | None
) -> Event | None:
    """The recorded call in which two replays from the same start first differ from each other."""
    found = []
    for number, last in plan.last_calls.items():
        ours, theirs = (_counterparts(each, start, number) for each in (a, b))
        for key, call in _calls(plan.run.ranks[number], start.boundary(number), last.last_seq):
            comparison = DiffResult(("one replay", "another"))
            if key in ours and key in theirs:
                has_ended = call.end_seq is not None and call.end_seq <= last.last_seq
                until = math.inf if has_ended else ours[key].seq
                compare_call(comparison, number, ours[key], theirs[key], until)
            if not all(map(_is_incidental, comparison.divergences)):
                found.append(call)
                break
    return min(found, key=lambda call: call.step, default=None)


def resumption(rank: Rank) -> Event | None:
    """The event at which a replay put in its snapshot."""
    return next(iter(rank.of_kind(Kind.RESTORE)), None)


def _counterparts(replayed: Run | None, start: Start, number: int) -> dict[_Key, Event]:
    if replayed is None or (rank := replayed.ranks.get(number)) is None:
        return {}
    if not start.snapshots:
        return dict(_calls(rank, -1, math.inf))
    return dict(_calls(rank, event.seq, math.inf)) if (event := resumption(rank)) else {}


def _calls(rank: Rank, after: int, until: float) -> Iterator[tuple[_Key, Event]]:
    seen: Counter[tuple[str, str]] = Counter()
    for _, call in numbered(rank, COMPARED_KINDS):
        if call.seq > until:
            return
        if call.seq > after:
            # After a splice, a loader that is made anew for each epoch has another label.
            name = call.kind, "" if call.kind == Kind.BATCH else call.subject
            seen[name] += 1
            yield (*name, seen[name]), call


def _distance(divergences: list[Divergence]) -> float:
    distances = [each.tensors.distance if each.tensors else math.nan for each in divergences]
    return math.nan if any(map(math.isnan, distances)) else max(distances, default=0.0)


def _ends_alike(plan: ReplayPlan, call: Event, other: Event) -> bool:
    """A message may hold addresses and temporary names, and an edit moves the lines."""
    if call.kind != Kind.EXCEPTION:
        return call.kind != Kind.EXIT or call.details == other.details
    is_same_line = bool(plan.changed_sources) or users_line(call.stack) == users_line(other.stack)
    return is_same_line and SequenceMatcher(None, _ending(call), _ending(other)).ratio() > 0.7


def _ending(call: Event) -> str:
    if call.kind == Kind.EXIT:
        return f"status {call.details['status']}"
    return repr(call.details["message"].partition("\n")[0][:200])


def is_a_share(divergence: Divergence) -> bool:
    """Of a gradient or an activation. A stored sum would hide that it differs."""
    return divergence.role == Role.SENT and bool(
        divergence.event.inside(Kind.FORWARD, Kind.BACKWARD)
    )


def _is_incidental(divergence: Divergence) -> bool:
    """Programs gather and log timings, pass on uninitialised memory, and draw random names.

    Where any of that matters, it shows in a weight, a gradient or an output.
    """
    return divergence.kind == "rng" or divergence.event.kind in (Kind.COLLECTIVE, Kind.LOG)
