"""What a rule is."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .finding import Category, Fault, Severity
from .run import Run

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

    @property
    def summary(self) -> str:
        return " ".join(self.documentation.partition("\n\n")[0].split())


def rule(
    name: str,
    category: Category,
    severity: Severity,
    *,
    needs: Iterable[Need] = (),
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
        )

    return define
