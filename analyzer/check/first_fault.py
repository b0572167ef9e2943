"""Makes one fault of those that ranks find each with their own numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ranktrace._analyzer.check.finding import Fault, Severity


def first_fault(faults: Iterable[Fault | None]) -> Iterator[Fault]:
    """Yield the earliest fault, with the ranks of all that are like it. Alarms go before info."""
    found = [fault for fault in faults if fault]
    if not found:
        return
    first = min(found, key=lambda fault: (fault.severity == Severity.INFO, fault.step))
    ranks: set[int] = set()
    blame: set[int] = set()
    for fault in found:
        if (fault.step, fault.severity) == (first.step, first.severity):
            ranks.update(fault.ranks)
            blame.update(fault.blame)
    yield replace(first, ranks=sorted(ranks), blame=sorted(blame))
