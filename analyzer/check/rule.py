"""The `@rule` decorator, which turns a function that checks a run into a `Rule`.

Every file in `analyzer/rules/` uses it, and so do users' own rules through `ranktrace.rules`.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run

Check = Callable[[Run], Iterable[Fault]]
# A need returns None if the run has the evidence, or else a phrase that says what is missing.
Need = Callable[[Run], str | None]


class Probe(StrEnum):
    """A part of the recorder whose records rules judge, by the name that a gap event gives it."""

    ALLOCATIONS = "allocations"
    AUTOCAST = "autocast"
    AUTOGRAD = "autograd"
    CHECKPOINTS = "checkpoints"
    CLIPPING = "clipping"
    COLLECTIVES = "collectives"
    CUDA_GRAPHS = "cuda_graphs"
    DATA = "data"
    DDP = "ddp"
    ENDING = "ending"
    INPUT_SOURCES = "input_sources"
    MODULES = "modules"
    OPTIMIZERS = "optimizers"
    OTHER_TRANSPORTS = "other_transports"
    PARAMETERS = "parameters"
    SCALER = "scaler"
    SCHEDULERS = "schedulers"
    SEEDS = "seeds"
    SETTINGS = "settings"
    UNTRAINED = "untrained"
    WATCHDOG = "watchdog"
    # Not a probe of its own: forward passes without gradients, which a program may pause alone.
    EVALUATION = "evaluation"


@dataclass(frozen=True)
class Rule:
    """A check with its name, its manual and its conditions. `rule` describes the fields."""

    name: str
    category: Category
    severity: Severity
    needs: tuple[Callable[[Any], str | None], ...]
    explained_by: tuple[str, ...]
    check: Callable[[Any], Iterable[Fault]]
    documentation: str  # Markdown
    needs_good_run: bool = False  # then `needs` and `check` are given a RankPair, and not a Run
    silence_needs: tuple[Need, ...] = ()
    also_reads: frozenset[Probe] = frozenset()
    holds_despite_gaps: bool = False
    is_experiment: bool = False  # then only `trace verify` can apply it
    # The rules whose findings are effects of its own, whatever their steps.
    explains: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """The first paragraph of the manual, on one line."""
        first_paragraph = self.documentation.partition("\n\n")[0]
        return " ".join(first_paragraph.split())


def rule(
    name: str,
    category: Category,
    severity: Severity,
    *,
    needs: Iterable[Need] = (),
    silence_needs: Iterable[Need] = (),
    explained_by: Iterable[str] = (),
    explains: Iterable[str] = (),
    also_reads: Iterable[Probe] = (),
    holds_despite_gaps: bool = False,
) -> Callable[[Check], Rule]:
    """Turn a check into a rule. The check's docstring is the manual that `trace rules` shows.

    Args:
        name: The name that users see, such as `clip-before-backward`.
        category: The part of training that the rule is about.
        severity: The severity of its findings, unless a fault sets its own.
        needs: Evidence from `needs.py` without which the check is not run. The rule is then
            listed as skipped.
        silence_needs: Evidence without which finding nothing proves nothing. The check still
            runs, and the rule is listed as skipped if it finds nothing.
        explained_by: Names of rules that can find the cause of this rule's findings. A finding is
            then listed under its cause, and not by itself. A baseline rule may name a category.
        explains: Names of rules whose findings are effects of this rule's, whatever their steps.
        also_reads: Probes whose records the check reads, besides those that `gaps.py` lists for
            its category. A finding is withheld if one of them failed in its step.
        holds_despite_gaps: Whether a finding is certain even in a step whose trace has a gap.
    """

    def define(check: Check) -> Rule:
        return Rule(
            name=name,
            category=Category(category),
            severity=Severity(severity),
            needs=tuple(needs),
            explained_by=tuple(explained_by),
            explains=tuple(explains),
            check=check,
            documentation=inspect.getdoc(check) or "",
            silence_needs=tuple(silence_needs),
            also_reads=frozenset(also_reads),
            holds_despite_gaps=holds_despite_gaps,
        )

    return define


def per_rank(check: Callable[[Rank], Iterable[Fault]]) -> Check:
    """Turn a check of one rank into a check of a run. Put it below `@rule`.

    The check then runs on whichever worker reads that rank, so its faults must hold no events.
    """

    @rank_summary
    @functools.wraps(check)
    def faults_of(rank: Rank) -> list[Fault]:
        return list(check(rank))

    @functools.wraps(check)
    def check_all_ranks(run: Run) -> Iterator[Fault]:
        for rank in run.ranks.values():
            yield from faults_of(rank)

    return check_all_ranks


def merge_across_shards(check: Check) -> Check:
    """Merge a check's faults that have the same step and lines. Put it below `@rule`.

    In a sharded model each rank names only the tensors that it holds, so the messages of one fault
    differ, and the engine would not merge them.
    """

    @functools.wraps(check)
    def check_and_merge(run: Run) -> Iterator[Fault]:
        by_place: dict[object, list[Fault]] = defaultdict(list)
        for fault in check(run):
            by_place[fault.step, tuple(fault.sites), fault.severity].append(fault)
        for faults in by_place.values():
            yield _merge(faults)

    return check_and_merge


def confirmed_across_shards(by_rank: list[list[tuple[Fault, bool]]]) -> Iterator[Fault]:
    """Yield the ranks' faults, each given with whether its rank sees only shards.

    One shard may be zero while the whole tensor is not, so such a fault must show on every rank.
    """
    is_on_every_rank = all(by_rank)
    for faults in by_rank:
        for fault, is_sharded in faults:
            if is_on_every_rank or not is_sharded:
                yield fault


def _merge(faults: list[Fault]) -> Fault:
    """Return the fault that names the most tensors, with the ranks and tensors of all."""
    ranks: set[int] = set()
    tensors: list[str] = []
    for fault in faults:
        ranks.update(fault.ranks)
        tensors.extend(fault.tensors)
    fullest = max(faults, key=lambda fault: len(fault.tensors))
    return replace(fullest, ranks=sorted(ranks), tensors=list(dict.fromkeys(tensors)))
