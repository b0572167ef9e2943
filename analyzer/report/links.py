"""Which calls of different ranks are one operation."""

from ranktrace._analyzer.distributed.collectives import match_collectives
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run


@cached
def collective_numbers(run: Run) -> dict[Event, int]:
    """The same for all sides of a collective, and for a send and its receive."""
    every = (collective for sequence in match_collectives(run) for collective in sequence)
    return {call: number for number, each in enumerate(every) for call in each.calls.values()}
