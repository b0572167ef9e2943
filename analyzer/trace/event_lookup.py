"""Finds a rank's events by kind and order, for the code that divides them into steps.

Once there are steps, `Rank.of_kind` and the methods of `Step` serve the same purpose.
"""

import bisect
import math
from collections.abc import Sequence

from ranktrace._analyzer.trace.events import Event, KindDetails, KindOutcome, between
from ranktrace._tracer.format.vocabulary import Kind, Role


class EventLookup:
    """The events of one rank, by kind."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._by_kind: dict[str, list[Event]] = {}
        for event in events:
            self._by_kind.setdefault(event.kind, []).append(event)

    def between(
        self, kind: Kind[KindDetails, KindOutcome], after: float = -1, before: float = math.inf
    ) -> Sequence[Event[KindDetails, KindOutcome]]:
        """Return the events of a kind that begin strictly between two sequence numbers."""
        return between(self._by_kind.get(kind, []), after, before)

    def neighbour(
        self, kind: Kind[KindDetails, KindOutcome], seq: int, offset: int
    ) -> Event[KindDetails, KindOutcome] | None:
        """Return an event near `seq`: offset 0 is the first from there on, -1 the last before."""
        events = self._by_kind.get(kind, [])
        index = bisect.bisect_left(events, seq, key=lambda event: event.seq) + offset
        return events[index] if 0 <= index < len(events) else None

    def repeats_batch(self, event: Event) -> bool:
        """Return whether the backward pass after `event` is on the same batch as the last one."""
        end = event.last_seq + 1
        last = self.neighbour(Kind.BACKWARD, end, -1)
        following = self.neighbour(Kind.BACKWARD, end, 0)
        if last is None or following is None:
            return False
        if self.between(Kind.BATCH, last.seq, following.seq):
            return False
        before_last = self.neighbour(Kind.BACKWARD, end, -2)
        last_inputs = self._first_inputs(before_last.seq if before_last else -1, last.seq)
        if last_inputs is None:
            return False
        following_inputs = self._first_inputs(last.seq, following.seq)
        # Without inputs of its own, it is a second backward pass through the same forward pass.
        return following_inputs is None or following_inputs == last_inputs

    def _first_inputs(self, after: int, before: int) -> tuple[int, ...] | None:
        """Return the hashes of the inputs of the first training forward pass in a range."""
        for forward in self.between(Kind.FORWARD, after, before):
            if forward.details["grad"]:
                inputs = forward.rollups(Role.INPUT)
                if inputs:
                    return inputs
        return None
