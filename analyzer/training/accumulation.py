"""What happens to a gradient between the backward passes that accumulate it.

The recorder reads each `.grad` as a pass leaves it and as the next one finds it. In a correct
accumulation both are the same bits. `accumulated-gradient-altered` judges the differences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ranktrace._analyzer.trace.events import (
    BackwardEvent,
    Event,
    KindDetails,
    KindOutcome,
    between,
    keys_of,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# One optimizer may accumulate over several steps of another. A bound keeps the search linear where
# a program makes a new optimizer in every step.
_STEPS_BEFORE_FIRST_UPDATE = 32


@dataclass(frozen=True, slots=True)
class AccumulationGap:
    """The time between two backward passes in a row, both before one update of an optimizer."""

    rank: Rank
    update: Update
    earlier: BackwardEvent
    later: BackwardEvent
    last: BackwardEvent  # the last pass before the update
    altered: frozenset[TensorKey]  # gradients that the later pass found with other values
    erased: frozenset[TensorKey]  # those that it found zero or missing

    def calls(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> Sequence[Event[KindDetails, KindOutcome]]:
        """Return the calls of a kind between the two passes."""
        return between(self.rank.of_kind(kind), self.earlier.last_seq, self.later.seq)

    def calls_after_last(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> Sequence[Event[KindDetails, KindOutcome]]:
        """Return the calls of a kind between the last pass and the end of the update."""
        return between(self.rank.of_kind(kind), self.last.last_seq, self.update.call.last_seq)


def accumulation_gaps(rank: Rank) -> Iterator[AccumulationGap]:
    """Yield the gaps across which some gradient is kept, in order.

    Each lists only gradients of its update's optimizer, and only finite ones.
    """
    backwards = rank.of_kind(Kind.BACKWARD)
    previous_end: dict[frozenset[str], int] = {}  # of each optimizer's latest update
    for update in rank.updates:
        earliest_step = rank.steps[max(0, update.step - _STEPS_BEFORE_FIRST_UPDATE)]
        start = previous_end.get(update.optimizers, earliest_step.events[0].seq - 1)
        previous_end[update.optimizers] = update.call.last_seq
        passes = between(backwards, start, update.call.last_seq)
        if len(passes) > 1 and not update.skipped:
            yield from reversed(list(_gaps_latest_first(rank, update, passes)))


def _gaps_latest_first(
    rank: Rank, update: Update, passes: Sequence[BackwardEvent]
) -> Iterator[AccumulationGap]:
    own = keys_of(update.applied, "nonzero")
    for index in reversed(range(1, len(passes))):
        earlier, later = passes[index - 1], passes[index]
        if earlier.spans(later):  # on two threads, so there is no time between them
            return
        carried = later.nonzero(Role.CARRIED_GRADIENT)
        # Once all of the optimizer's gradients are cleared, earlier passes were for something else.
        has_restarted = own.isdisjoint(carried)
        if not carried or (has_restarted and earlier.stack != later.stack):
            return
        altered: frozenset[TensorKey] = frozenset()
        erased: frozenset[TensorKey] = frozenset()
        if earlier.rollups(Role.GRADIENT) != later.rollups(Role.CARRIED_GRADIENT):
            if earlier.nonfinite(Role.GRADIENT):
                return
            left = own & earlier.nonzero(Role.GRADIENT)
            before = earlier.hashes(Role.GRADIENT)
            after = later.hashes(Role.CARRIED_GRADIENT)
            altered = frozenset(key for key in left & carried if before[key] != after[key])
            erased = left - carried
        yield AccumulationGap(rank, update, earlier, later, passes[-1], altered, erased)
        if has_restarted:
            return
