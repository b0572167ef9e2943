"""Looks up a rank's events by their order, before they have been divided into steps."""

import bisect
from collections.abc import Sequence
from itertools import pairwise

from ranktrace._analyzer.trace.events import Event, KindDetails, KindOutcome, between
from ranktrace._tracer.format.vocabulary import Kind, Role


class EventLookup:
    def __init__(self, events: Sequence[Event]) -> None:
        self._by_kind: dict[str, list[Event]] = {}
        for event in events:
            self._by_kind.setdefault(event.kind, []).append(event)

    def between(
        self, kind: Kind[KindDetails, KindOutcome], after: float = -1, before: float = float("inf")
    ) -> Sequence[Event[KindDetails, KindOutcome]]:
        return between(self._by_kind.get(kind, []), after, before)

    def neighbour(
        self, kind: Kind[KindDetails, KindOutcome], seq: int, offset: int
    ) -> Event[KindDetails, KindOutcome] | None:
        """Offset 0 is the first event of the kind from `seq` on, and -1 the last one before."""
        events = self._by_kind.get(kind, [])
        index = bisect.bisect_left(events, seq, key=lambda event: event.seq) + offset
        return events[index] if 0 <= index < len(events) else None

    def repeats_batch(self, event: Event) -> bool:
        """Whether the backward after `event` works on the batch of the one that it ends."""
        before, this, following = (
            self.neighbour(Kind.BACKWARD, event.last_seq + 1, offset) for offset in (-2, -1, 0)
        )
        if this is None or following is None:
            return False
        if self.between(Kind.BATCH, this.seq, following.seq):
            return False
        first = self._first_input(before.seq if before else -1, this.seq)
        second = self._first_input(this.seq, following.seq)
        if first is None or second is None:
            return first is not None  # a second backward through one forward
        return first == second

    def moves_weights(self, backward: Event, following: Event) -> bool:
        """Whether the models that got gradients have changed by the next backward, as in SAM."""
        previous = self.neighbour(Kind.BACKWARD, backward.seq, -1)
        models = {reading.owner for reading in backward.readings_of(Role.GRADIENT)}
        before, after = (
            {
                reading.slot: reading.rollup
                for forward in self.between(Kind.FORWARD, start, end)
                for reading in forward.readings_of(Role.WEIGHT)
                if reading.owner in models
            }
            for start, end in pairwise(
                (previous.seq if previous else -1, backward.seq, following.seq)
            )
        )
        return any(before.get(slot, rollup) != rollup for slot, rollup in after.items())

    def _first_input(self, after: int, before: int) -> list[int] | None:
        for forward in self.between(Kind.FORWARD, after, before):
            if forward.details["grad"] and (inputs := forward.readings_of(Role.INPUT)):
                return [reading.rollup for reading in inputs]
        return None
