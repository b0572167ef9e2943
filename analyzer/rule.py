"""What a rule is, and the evidence that rules can ask for."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracer.format.vocabulary import Kind

from .finding import Category, Fault, Severity
from .replicas import moments
from .run import Run

Check = Callable[[Run], Iterable[Fault]]
Need = Callable[[Run], str | None]  # says what the run lacks, if anything


@dataclass(frozen=True)
class Rule:
    name: str
    category: Category
    severity: Severity
    needs: tuple[Need, ...]
    check: Check
    documentation: str  # Markdown

    @property
    def summary(self) -> str:
        return " ".join(self.documentation.partition("\n\n")[0].split())


def rule(
    name: str, category: Category, severity: Severity, *, needs: Iterable[Need] = ()
) -> Callable[[Check], Rule]:
    """Make a rule of a check. Its docstring is what `trace rules` and the manual show."""

    def define(check: Check) -> Rule:
        return Rule(name, category, severity, tuple(needs), check, inspect.getdoc(check) or "")

    return define


def ddp(run: Run) -> str | None:
    return _lacks(run, Kind.DDP_WRAP, "no model is wrapped in DistributedDataParallel")


def scheduler(run: Run) -> str | None:
    return _lacks(run, Kind.SCHEDULER_STEP, "no torch scheduler was stepped")


def optimizer(run: Run) -> str | None:
    return _lacks(run, Kind.OPTIMIZER_STEP, "no optimizer was stepped")


def two_replicas(run: Run) -> str | None:
    declared = any(replicas.inferred is None for replicas in moments(run))
    return None if declared else "the trace has no weights or gradients of two declared replicas"


def _lacks(run: Run, kind: Kind, reason: str) -> str | None:
    return None if any(rank.of_kind(kind) for rank in run.ranks.values()) else reason
