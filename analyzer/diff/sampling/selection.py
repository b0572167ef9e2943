"""Picks the ranks of one unit that a diff must read, from their profiles as these come in.

A unit is a set of ranks that should agree. A diff needs the lowest rank of each behaviour, and at
each point of training the lowest rank with each of the first few different values.
"""

from collections import Counter
from collections.abc import Container, Hashable

import numpy as np

from ranktrace._analyzer.diff.sampling.profiles import SharedValues
from ranktrace._analyzer.trace.index.columns import stable_hash

# A diff measures the distance of this many ranks that differ from the lowest. It tells the others
# apart by their hashes alone.
MAX_MEASURED_RANKS = 4


class UnitSelection:
    """Is given the ranks of a unit in ascending order, and keeps far less than all their hashes."""

    def __init__(self) -> None:
        self.needed: set[int] = set()
        self.same_behaviour: dict[int, int] = {}  # for each rank, the lowest that behaved like it
        self.same_values: dict[int, int] = {}  # and the lowest that also has all of its values
        self.all_agree = True
        # So many ranks differ in a coarse hash that a difference which matters may be hidden.
        self.is_too_coarse = False
        self._behaviour_counts: Counter[int] = Counter()
        self._lowest_with: dict[Hashable, int] = {}
        # By behaviour: the first hash seen at each index, then the second, and so on; 0 for none.
        self._known_hashes: dict[Hashable, list[np.ndarray]] = {}
        self._agreed: SharedValues | None = None

    @property
    def shape(self) -> Hashable:
        """A key that is equal for units in which a diff compares as many values, if all agree."""
        counts = self._behaviour_counts.items()
        return frozenset((behaviour, min(count, 2)) for behaviour, count in counts)

    def add(self, number: int, values: SharedValues) -> None:
        """Take the next rank into account."""
        self._behaviour_counts[values.behaviour] += 1
        behaviour = (values.behaviour, values.layout)
        with_hashes = (behaviour, stable_hash(values.hashes))
        self.same_behaviour[number] = self._lowest_with.setdefault(behaviour, number)
        self.same_values[number] = self._lowest_with.setdefault(with_hashes, number)
        if self.same_values[number] != number:
            return
        self._check_agreement(values)
        has_new_hash = self._record_hashes(values, self._known_hashes.setdefault(behaviour, []))
        if has_new_hash or self.same_behaviour[number] == number:
            self.needed.add(number)

    def second_ranks(self, read: Container[int]) -> list[int]:
        """Return one more rank for each behaviour of which fewer than two would be read."""
        read_counts: Counter[int] = Counter()
        lowest_unread: dict[int, int] = {}
        for number, lowest in self.same_behaviour.items():
            if number in read:
                read_counts[lowest] += 1
            else:
                lowest_unread.setdefault(lowest, number)
        return [number for lowest, number in lowest_unread.items() if read_counts[lowest] < 2]

    def forget_hashes(self) -> None:
        """Free what only `add` needs, once all ranks of the unit are in."""
        self._known_hashes = {}
        self._lowest_with = {}
        self._agreed = None

    def _check_agreement(self, values: SharedValues) -> None:
        agreed = self._agreed or values
        if agreed.layout != values.layout:
            self.all_agree = False
        if not self.all_agree:
            return
        hashes = np.where(agreed.hashes == 0, values.hashes, agreed.hashes)
        self.all_agree = bool(((hashes == values.hashes) | (values.hashes == 0)).all())
        self._agreed = values._replace(hashes=hashes)

    def _record_hashes(self, values: SharedValues, known: list[np.ndarray]) -> bool:
        """Add a rank's new hashes to `known` where there is room, and return whether any was."""
        hashes = values.hashes
        is_unrecorded = hashes != 0
        for layer in known:
            is_unrecorded &= hashes != layer
        new_count = is_unrecorded.sum()

        for depth in range(1 + MAX_MEASURED_RANKS):
            if not is_unrecorded.any():
                break
            if depth == len(known):
                known.append(np.zeros_like(hashes))
            fits = is_unrecorded & (known[depth] == 0)
            known[depth][fits] = hashes[fits]
            is_unrecorded &= ~fits

        if is_unrecorded[len(hashes) - values.coarse_count :].any():
            self.is_too_coarse = True
        return bool(is_unrecorded.sum() < new_count)
