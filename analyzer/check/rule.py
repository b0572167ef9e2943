"""What a rule is, and the decorators that make one of a check."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run

Check = Callable[[Run], Iterable[Fault]]
Need = Callable[[Run], str | None]  # says what the run lacks, if anything


@dataclass(frozen=True)
class Rule:
    name: str
    category: Category
    severity: Severity
    needs: tuple[Callable[[Any], str | None], ...]
    explained_by: tuple[str, ...]  # rules whose findings are the cause of this one's
    check: Callable[[Any], Iterable[Fault]]
    documentation: str  # Markdown
    needs_good_run: bool = False  # then `needs` and `check` are given a baseline.Pair, not a Run
    # Without these the rule still runs, but if it finds nothing it is listed as skipped.
    silence_needs: tuple[Need, ...] = ()

    @property
    def summary(self) -> str:
        return " ".join(self.documentation.partition("\n\n")[0].split())


def rule(
    name: str,
    category: Category,
    severity: Severity,
    *,
    needs: Iterable[Need] = (),
    silence_needs: Iterable[Need] = (),
    explained_by: Iterable[str] = (),
) -> Callable[[Check], Rule]:
    """Make a rule of a check. Its docstring is what `trace rules` and the manual show."""

    def define(check: Check) -> Rule:
        return Rule(
            name,
            Category(category),
            Severity(severity),
            tuple(needs),
            tuple(explained_by),
            check,
            inspect.getdoc(check) or "",
            silence_needs=tuple(silence_needs),
        )

    return define


def per_rank(check: Callable[[Rank], Iterable[Fault]]) -> Check:
    """For a check that judges each rank alone, and so can run wherever that rank is read."""
    faults_of = rank_summary(functools.wraps(check)(lambda rank: list(check(rank))))

    @functools.wraps(check)
    def of_all(run: Run) -> Iterator[Fault]:
        return (fault for rank in run.ranks.values() for fault in faults_of(rank))

    return of_all


def merge_across_shards(check: Check) -> Check:
    """Faults at the same step and lines are one, although each rank names only what it holds."""

    @functools.wraps(check)
    def joined(run: Run) -> Iterator[Fault]:
        alike: dict[object, list[Fault]] = {}
        for fault in check(run):
            alike.setdefault((fault.step, tuple(fault.sites), fault.severity), []).append(fault)
        for faults in alike.values():
            yield replace(
                max(faults, key=lambda fault: len(fault.tensors)),
                ranks=sorted({rank for fault in faults for rank in fault.ranks}),
                tensors=list(dict.fromkeys(name for fault in faults for name in fault.tensors)),
            )

    return joined
