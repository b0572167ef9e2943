"""The `@baseline_rule` decorator for rules that need a good run, and the `Change` they yield."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Rule, rule

BaselineCheck = Callable[[RankPair], Iterable["Change"]]
# Returns None if a rule can be applied to the two runs, or else a phrase that says why not.
BaselineNeed = Callable[[RankPair], str | None]


class ChangeEvidence(IntEnum):
    """What shows a change, the most telling first.

    All but `BEHAVIOUR` are symptoms, which any earlier alarm explains.
    """

    BEHAVIOUR = 0  # the program does something else
    RESULT = 1  # the same values lead to another result
    SCALE = 2  # values are of another magnitude


@dataclass(frozen=True, kw_only=True)
class Change(Fault):
    """Something that held in a good run, and does not hold in the rank that is checked."""

    topic: str  # equal for the same change on other ranks, or against other good runs
    ranks: tuple[int, ...] = ()  # if empty, the ranks that the pair stands for are filled in
    evidence: ChangeEvidence = ChangeEvidence.BEHAVIOUR


def baseline_rule(
    name: str,
    category: Category,
    *,
    needs: Iterable[BaselineNeed] = (),
    explained_by: Iterable[str] = (),
) -> Callable[[BaselineCheck], Rule]:
    """Turn a check of a `RankPair` into a rule whose findings are warnings.

    The arguments are those of `rule`. Here `explained_by` may also name a category, which stands
    for its rules that need no good run.
    """

    def define(check: Callable[[Any], Iterable[Change]]) -> Rule:
        plain = rule(name, category, Severity.WARNING, explained_by=explained_by)(check)
        return replace(plain, needs=tuple(needs), needs_good_run=True)

    return define


def several_ranks(pair: RankPair) -> str | None:
    """Require that both runs are distributed, and sharded in the same way."""
    if min(pair.current.rank.world_size, pair.good.rank.world_size) == 1:
        return "the run or the good run has one rank"
    return None if pair.runs.same_sharding else "the runs are sharded in different ways"


def same_start(pair: RankPair) -> str | None:
    """Require that both runs were resumed, or that neither was."""
    return None if pair.runs.same_start else "only one of the runs was resumed"
