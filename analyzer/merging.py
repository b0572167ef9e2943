"""Joins what is found on single ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from .finding import Fault
from .rank import Rank
from .remembering import summarised
from .rule import Check
from .run import Run


def rank_by_rank(check: Callable[[Rank], Iterable[Fault]]) -> Check:
    """For a check that judges each rank alone, and so can run wherever that rank is read."""
    faults_of = summarised(functools.wraps(check)(lambda rank: list(check(rank))))

    @functools.wraps(check)
    def of_all(run: Run) -> Iterator[Fault]:
        return (fault for rank in run.ranks.values() for fault in faults_of(rank))

    return of_all


def one_for_all_shards(check: Check) -> Check:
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
