"""A list of named tensors, held as two columns: the keys (names) and the tensors.

The same names are read in every step. They are interned as one `TensorKeys` object, so whatever
depends only on them is worked out once, and found again by that object's identity.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, compress
from typing import Any, TypeVar

import torch

from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.runtime.tensors.named import NamedTensor, Scattered

# A plain tuple, since one is made for every tensor: name, owner, replicas and placement, as in
# `NamedTensor`.
KeyEntry = tuple[str, str, str, Placement | Scattered | None]
Value = TypeVar("Value")

_MAX_CACHED_TENSORS = 50_000
_ENTRY_OVERHEAD = 4  # an entry counts as this many tensors more, so that empty ones count too


class TensorBoundedCache(dict[Hashable, Value]):
    """A cache that empties itself once its entries describe too many tensors.

    Counting entries would not bound its memory, since they differ widely in size.
    """

    _weight = 0

    def keep(self, key: Hashable, value: Value, tensors: int) -> Value:
        """Store and return a value that describes this many tensors."""
        if self._weight > _MAX_CACHED_TENSORS:
            self.clear()
            self._weight = 0
        self._weight += tensors + _ENTRY_OVERHEAD
        self[key] = value
        return value


class TensorKeys:
    """The keys of a `TensorList`. `intern_keys` makes them, so that equal ones are one object."""

    def __init__(self, entries: tuple[KeyEntry, ...]) -> None:
        self.entries = entries
        # For `fingerprints.py`: the signature and recipe of the last tensors with these keys.
        self.last_use: Any = (None, None)

    @cached_property
    def groups(self) -> list[list[bool]]:
        """A mask for each combination of owner and replicas. The trace stores each by itself."""
        memberships = [(owner, replicas) for _, owner, replicas, _ in self.entries]
        masks = []
        for group in dict.fromkeys(memberships):
            masks.append([membership == group for membership in memberships])
        return masks

    @cached_property
    def owners(self) -> set[str]:
        """The labels of the models or optimizers that own the tensors."""
        return {owner for _, owner, _, _ in self.entries}

    def where(self, mask: Sequence[bool]) -> "TensorKeys":
        """Return the keys at which `mask` is true."""
        cache_key = (self, bytes(mask))
        selected = _interned.get(cache_key)
        if selected is None:
            selected = intern_keys(tuple(compress(self.entries, mask)))
            _interned.keep(cache_key, selected, len(mask))
        return selected


# By their entries; also by how they were made, for the results of `where` and `joined`.
_interned: TensorBoundedCache[TensorKeys] = TensorBoundedCache()


def intern_keys(entries: tuple[KeyEntry, ...]) -> TensorKeys:
    """Return the shared `TensorKeys` object for these entries."""
    return _interned.get(entries) or _interned.keep(entries, TensorKeys(entries), len(entries))


class TensorList:
    """An iterable of `NamedTensor`s. Like those, it must not outlive the probe's call."""

    __slots__ = ("keys", "parameters", "tensors")

    def __init__(
        self, keys: TensorKeys, tensors: list[torch.Tensor], parameters: Sequence[Any] = ()
    ) -> None:
        self.keys = keys
        self.tensors = tensors
        self.parameters = parameters  # as in `NamedTensor`, or empty if there are none

    @classmethod
    def of(cls, named_tensors: Iterable[NamedTensor]) -> "TensorList":
        """Return the tensors as a `TensorList`, without a copy if they are one already."""
        if type(named_tensors) is TensorList:
            return named_tensors
        entries, tensors, parameters = [], [], []
        for name, tensor, owner, replicas, placement, parameter in named_tensors:
            entries.append((name, owner, replicas, placement))
            tensors.append(tensor)
            parameters.append(parameter)
        return cls(intern_keys(tuple(entries)), tensors, parameters)

    @classmethod
    def joined(cls, parts: Sequence["TensorList"]) -> "TensorList":
        """Concatenate lists that have no `parameters`."""
        if len(parts) == 1:
            return parts[0]
        cache_key = (None, *[part.keys for part in parts])
        keys = _interned.get(cache_key)
        if keys is None:
            entries = tuple(chain.from_iterable(part.keys.entries for part in parts))
            keys = _interned.keep(cache_key, intern_keys(entries), len(entries))
        tensors = []
        for part in parts:
            tensors += part.tensors
        return cls(keys, tensors)

    def where(self, mask: Sequence[bool]) -> "TensorList":
        """Return the tensors at which `mask` is true."""
        if all(mask):
            return self
        tensors = list(compress(self.tensors, mask))
        parameters = list(compress(self.parameters, mask))
        return TensorList(self.keys.where(mask), tensors, parameters)

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[NamedTensor]:
        parameters = self.parameters or [None] * len(self.tensors)
        for (name, owner, replicas, placement), tensor, parameter in zip(
            self.keys.entries, self.tensors, parameters, strict=True
        ):
            yield NamedTensor(name, tensor, owner, replicas, placement, parameter)
