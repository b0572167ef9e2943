"""Which members of a unit a diff must read, from their columns as these come in."""

from collections import Counter
from collections.abc import Container, Hashable

import numpy as np

from ranktrace._analyzer.diff.sampling.profiles import Column
from ranktrace._analyzer.trace.index.columns import digest

MAX_MEASURED_RANKS = 4  # of the ranks that differ from the lowest; the others go by their hashes


class Tally:
    """A unit is a set of ranks that should agree: replicas, or the members of a group.

    Needed are the lowest rank of each form, and for each place the lowest rank with each of the
    first few values.
    """

    def __init__(self) -> None:
        self.needed: set[int] = set()
        self.like: dict[int, int] = {}  # the lowest rank of each rank's form
        self.same: dict[int, int] = {}  # and the lowest that has all its values too
        self.is_quiet = True  # all agree in everything
        self.is_too_coarse = False  # so many differ that one which matters may be hidden
        self._forms: Counter[int] = Counter()
        self._lowest: dict[Hashable, int] = {}
        self._seen: dict[int, list[np.ndarray]] = {}  # by form; 0 where a place had no more
        self._agreed: Column | None = None

    @property
    def shape(self) -> Hashable:
        """Quiet units of one shape compare as many values."""
        return frozenset((form, min(count, 2)) for form, count in self._forms.items())

    def add(self, number: int, column: Column) -> None:
        self._forms[column.form] += 1
        self.like[number] = self._lowest.setdefault(column.form, number)
        self.same[number] = self._lowest.setdefault((column.form, digest(column.values)), number)
        is_new = self.same[number] == number
        if is_new:
            self._hold_against_all(column)
        if (is_new and self._brings_a_value(column)) or self.like[number] == number:
            self.needed.add(number)

    def partners(self, read: Container[int]) -> list[int]:
        """A second rank for each form of which only one would be read."""
        counts = Counter(like for number, like in self.like.items() if number in read)
        lowest = {like: n for n, like in reversed(self.like.items()) if n not in read}
        return [number for like, number in lowest.items() if counts[like] < 2]

    def forget_values(self) -> None:
        """Once all members are in."""
        self._seen, self._lowest, self._agreed = {}, {}, None

    def _hold_against_all(self, column: Column) -> None:
        agreed = self._agreed or column
        self.is_quiet &= agreed.layout == column.layout
        if self.is_quiet:
            values = np.where(agreed.values == 0, column.values, agreed.values)
            self.is_quiet = bool(((values == column.values) | (column.values == 0)).all())
            self._agreed = column._replace(values=values)

    def _brings_a_value(self, column: Column) -> bool:
        values, seen = column.values, self._seen.setdefault(column.form, [])
        is_new = values != 0
        for earlier in seen:
            is_new &= values != earlier
        count = is_new.sum()
        for index in range(1 + MAX_MEASURED_RANKS):
            if index == len(seen) and is_new.any():
                seen.append(np.zeros_like(values))
            if index < len(seen):
                has_room = is_new & (seen[index] == 0)
                seen[index][has_room] = values[has_room]
                is_new &= ~has_room
        self.is_too_coarse |= bool(is_new[len(values) - column.coarse :].any())
        return bool(is_new.sum() < count)
