"""What a rule that needs a good run is, and what it yields."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Rule, rule


class ChangeEvidence(IntEnum):
    """The most telling first. But for a habit it is a symptom, which any earlier alarm explains."""

    HABIT = 0  # what the program does
    LOCKSTEP = 1  # another result of the same values
    SCALE = 2


@dataclass(frozen=True, kw_only=True)
class Change(Fault):
    """Something that held in a good run, and does not in the rank that is judged."""

    topic: str  # what it is about: equal for the same change on other ranks, or from other runs
    ranks: tuple[int, ...] = ()  # filled in afterwards
    evidence: ChangeEvidence = ChangeEvidence.HABIT


def baseline_rule(
    name: str,
    category: Category,
    *,
    needs: Iterable[Callable[[RankPair], str | None]] = (),
    explained_by: Iterable[str] = (),
) -> Callable[[Callable[[RankPair], Iterable[Change]]], Rule]:
    """`explained_by` may also name categories, for their rules that need no good run."""

    def define(check: Callable[[Any], Iterable[Change]]) -> Rule:
        plain = rule(name, category, Severity.WARNING, explained_by=explained_by)(check)
        return replace(plain, needs=tuple(needs), needs_good_run=True)

    return define


def several_ranks(pair: RankPair) -> str | None:
    sizes = (side.rank.world_size for side in (pair.ours, pair.theirs))
    if min(sizes) == 1:
        return "the run or the good run has one rank"
    return None if pair.runs.same_sharding else "the runs are sharded in different ways"


def same_start(pair: RankPair) -> str | None:
    return None if pair.runs.same_start else "only one of the runs was resumed"
