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
        """Return the value that is stored for this very object, if any."""
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: Key, value: Value) -> None:
        # The callback must not be a Python function: a signal handler could run inside one, and
        # Python ignores exceptions from weak references' callbacks.
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = (weakref.ref(key, forget), value)

    def __len__(self) -> int:
        return len(self._entries)

    def discard(self, key: Key) -> None:
        """Forget an object, if it is known."""
        self._entries.pop(id(key), None)

    def items(self) -> Iterator[tuple[Key, Value]]:
        """Yield the objects that are still alive, with their values."""
        for reference, value in list(self._entries.values()):
            key = reference()
            if key is not None:
                yield key, value


class ObjectLabels:
    """Names objects by their class and order of appearance: AdamW, AdamW#2."""

    def __init__(self) -> None:
        self._labels: IdentityMap[object, str] = IdentityMap()
        self._uses: Counter[str] = Counter()

    def clear(self) -> None:
        """Forget all labels, for a new trace."""
        self._labels = IdentityMap()
        self._uses = Counter()

    def of(self, instance: object) -> str:
        """Return an object's label, and give it one if it has none yet."""
        label = self._labels.get(instance)
        if label is None:
            label = self._labels[instance] = self.fresh(type(instance).__name__)
        return label

    def items(self) -> Iterator[tuple[object, str]]:
        """Yield the labelled objects that are still alive, with their labels."""
        return self._labels.items()

    def fresh(self, name: str) -> str:
        """Return an unused label: `name`, followed by a number from its second use on."""
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
