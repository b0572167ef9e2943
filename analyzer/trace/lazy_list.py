"""A read-only list of a rank's steps, events or updates, which reads each step on first use.

`LazySteps` hands these out in place of lists. Users' own rules get them too, so they also support
slicing, `+` and `==` as a list does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, overload

import numpy as np

Item = TypeVar("Item")


class LazyList(Sequence[Item]):
    """A list that knows the step of each item, and gets a step's items when one is needed."""

    def __init__(
        self,
        item_steps: np.ndarray,
        items_of_step: Callable[[int], Sequence[Item]],
        indices: range | None = None,
    ) -> None:
        """`item_steps` is sorted. `indices` restricts the list to a slice of those items."""
        self._item_steps = item_steps
        self._items_of_step = items_of_step
        self._indices = range(len(item_steps)) if indices is None else indices
        self._loaded: list[Item] | None = None  # all items, after the first full iteration

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> "LazyList[Item]": ...

    def __getitem__(self, index: int | slice) -> "Item | LazyList[Item]":
        if isinstance(index, slice):
            return LazyList(self._item_steps, self._items_of_step, self._indices[index])
        if self._loaded is not None:
            return self._loaded[index]
        return next(self._read([self._indices[index]]))

    def __iter__(self) -> Iterator[Item]:
        if self._loaded is not None:
            return iter(self._loaded)
        return self._read_and_keep()

    def __reversed__(self) -> Iterator[Item]:
        if self._loaded is not None:
            return reversed(self._loaded)
        return self._read(reversed(self._indices))

    def __add__(self, other: Iterable[Item]) -> list[Item]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Item]) -> list[Item]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LazyList) and list(self) == list(other)

    def _read_and_keep(self) -> Iterator[Item]:
        items = []
        for item in self._read(self._indices):
            items.append(item)
            yield item
        self._loaded = items

    def _read(self, indices: Iterable[int]) -> Iterator[Item]:
        step_start = 0  # the index of the first of `step_items`
        step_items: Sequence[Item] = ()
        for index in indices:
            if not step_start <= index < step_start + len(step_items):
                step = self._item_steps[index]
                step_start = int(self._item_steps.searchsorted(step))
                step_items = self._items_of_step(int(step))
            yield step_items[index - step_start]
