"""Which calls of different ranks are one operation."""

from ranktrace._analyzer.collectives import meetings
from ranktrace._analyzer.events import Event
from ranktrace._analyzer.remembering import remembered
from ranktrace._analyzer.run import Run


@remembered
def meeting_numbers(run: Run) -> dict[Event, int]:
    """The same for all sides of a collective, and for a send and its receive."""
    every = (meeting for sequence in meetings(run) for meeting in sequence)
    return {call: number for number, each in enumerate(every) for call in each.calls.values()}
