"""Holds a replay's trace against the recording, with the ordinary diff."""

from dataclasses import dataclass
from enum import StrEnum

from analyzer.diff.comparison import Comparison, Divergence
from analyzer.diff.runs import compare_calls
from analyzer.run import Run
from tracer.format.vocabulary import Kind

from .plan import Plan

# Rounding differences, as from a nondeterministic kernel, stay below this for some steps.
_CLOSE = 1e-3


class Match(StrEnum):
    EXACT = "exact"
    CLOSE = "close"
    DIFFERENT = "different"


@dataclass(frozen=True)
class Verdict:
    match: Match
    comparison: Comparison  # without the incidental differences
    incidental: list[Divergence]


def judge(plan: Plan, replayed: Run) -> Verdict:
    comparison = Comparison(("the recording", "the replay"))
    for number, last in plan.last_calls.items():
        recorded = plan.run.ranks[number]
        if number in replayed.ranks:
            compare_calls(comparison, recorded, replayed.ranks[number], last.last_seq)
        else:
            comparison.add_calls(number, recorded.events[0], "called", "not called")
    incidental = [each for each in comparison.divergences if _is_incidental(each)]
    comparison.divergences = [each for each in comparison.divergences if not _is_incidental(each)]
    if not comparison.divergences:
        return Verdict(Match.EXACT, comparison, incidental)
    is_close = all(
        each.tensors and each.tensors.distance < _CLOSE for each in comparison.divergences
    )
    return Verdict(Match.CLOSE if is_close else Match.DIFFERENT, comparison, incidental)


def _is_incidental(divergence: Divergence) -> bool:
    """Programs gather and log timings, pass on uninitialised memory, and draw random names.

    Where any of that matters, it shows in a weight, a gradient or an output.
    """
    return divergence.kind == "rng" or divergence.event.kind in (Kind.COLLECTIVE, Kind.LOG, Kind.OP)
