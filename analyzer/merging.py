"""Joins what ranks find about their own shards of one model."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from .finding import Fault
from .rule import Check
from .run import Run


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
