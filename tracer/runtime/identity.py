"""Remembers things about the user's objects without touching them or keeping them alive."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class IdentityMap(Generic[Key, Value]):
    """A weak mapping by identity, since users' classes may define `__eq__` or be unhashable."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Value]] = {}

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: Key, value: Value) -> None:
        # Not a Python function: a signal handler could run in it, and its exception be ignored.
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = (weakref.ref(key, forget), value)

    def items(self) -> Iterator[tuple[Key, Value]]:
        for reference, value in list(self._entries.values()):
            if (key := reference()) is not None:
                yield key, value


class ObjectLabels:
    """Names objects by class and order of appearance: AdamW, AdamW#2."""

    def __init__(self) -> None:
        self._labels: IdentityMap[object, str] = IdentityMap()
        self._used: Counter[str] = Counter()

    def clear(self) -> None:
        self._labels, self._used = IdentityMap(), Counter()

    def of(self, thing: object) -> str:
        if (label := self._labels.get(thing)) is None:
            label = self._labels[thing] = self.fresh(type(thing).__name__)
        return label

    def items(self) -> Iterator[tuple[object, str]]:
        return self._labels.items()

    def fresh(self, name: str) -> str:
        self._used[name] += 1
        return name if self._used[name] == 1 else f"{name}#{self._used[name]}"
