"""Which calls of different ranks are one operation."""

from ..collectives import meetings
from ..events import Event
from ..remembering import remembered
from ..run import Run


@remembered
def meeting_numbers(run: Run) -> dict[Event, int]:
    """The same for all sides of a collective, and for a send and its receive."""
    every = (meeting for sequence in meetings(run) for meeting in sequence)
    return {call: number for number, each in enumerate(every) for call in each.calls.values()}
