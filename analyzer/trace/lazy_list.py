"""A list whose items are read step by step, when they are first asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, overload

import numpy as np

Item = TypeVar("Item")


class LazyList(Sequence[Item]):
    def __init__(
        self, steps: np.ndarray, of_step: Callable[[int], Sequence[Item]], part: range | None = None
    ) -> None:
        """`steps` has the step of each item, in order."""
        self._steps, self._of_step = steps, of_step
        self._part = range(len(steps)) if part is None else part
        self._all: list[Item] | None = None  # once it has been gone through

    def __len__(self) -> int:
        return len(self._part)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> "LazyList[Item]": ...

    def __getitem__(self, index: int | slice) -> "Item | LazyList[Item]":
        if isinstance(index, slice):
            return LazyList(self._steps, self._of_step, self._part[index])
        return next(self._items([self._part[index]])) if self._all is None else self._all[index]

    def __iter__(self) -> Iterator[Item]:
        return self._first_pass() if self._all is None else iter(self._all)

    def __reversed__(self) -> Iterator[Item]:
        return self._items(reversed(self._part)) if self._all is None else reversed(self._all)

    def __add__(self, other: Iterable[Item]) -> list[Item]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Item]) -> list[Item]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LazyList) and list(self) == list(other)

    def _first_pass(self) -> Iterator[Item]:
        seen = []
        for item in self._items(self._part):
            seen.append(item)
            yield item
        self._all = seen

    def _items(self, indices: Iterable[int]) -> Iterator[Item]:
        start = 0
        items: Sequence[Item] = ()
        for index in indices:
            if not start <= index < start + len(items):
                step = self._steps[index]
                start, items = int(self._steps.searchsorted(step)), self._of_step(int(step))
            yield items[index - start]
