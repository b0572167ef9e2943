"""What a rule that needs a good run is, and what it yields."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..finding import Category, Fault, Severity
from ..rule import Rule, rule
from .pair import Pair


@dataclass(frozen=True, kw_only=True)
class Change(Fault):
    """Something that held in a good run, and does not in the rank that is judged."""

    topic: str  # what it is about: equal for the same change on other ranks, or from other runs
    ranks: tuple[int, ...] = ()  # filled in afterwards
    is_symptom: bool = False  # so any other alarm up to that step explains it


def rule_against(
    name: str,
    category: Category,
    *,
    needs: Iterable[Callable[[Pair], str | None]] = (),
    explained_by: Iterable[str] = (),
) -> Callable[[Callable[[Pair], Iterable[Change]]], Rule]:
    """`explained_by` may also name categories, for their rules that need no good run."""

    def define(check: Callable[[Pair], Iterable[Change]]) -> Rule:
        plain = rule(name, category, Severity.WARNING, explained_by=explained_by)(check)  # type: ignore[arg-type]
        return replace(plain, needs=tuple(needs), needs_good_run=True)

    return define


def several_ranks(pair: Pair) -> str | None:
    sizes = (side.rank.world_size for side in (pair.ours, pair.theirs))
    return None if min(sizes) > 1 else "the run or the good run has one rank"


def same_start(pair: Pair) -> str | None:
    return None if pair.runs.same_start else "only one of the runs was resumed"
