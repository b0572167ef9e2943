"""Named tensors as two columns. The names repeat in every step, so work on them is done once."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, compress
from typing import Any

import torch

from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.runtime.tensors.memo import TensorBoundedCache
from ranktrace._tracer.runtime.tensors.named import NamedTensor, Scattered

TensorKey = tuple[str, str, str, Placement | Scattered | None]  # name, owner, replicas, placement

_rosters: "TensorBoundedCache[TensorKeys]" = TensorBoundedCache()


class TensorKeys:
    """Get one from `roster_of`, so that equal ones are one object and are compared at once."""

    def __init__(self, entries: tuple[TensorKey, ...]) -> None:
        self.entries = entries
        self.last_use: Any = (None, None)  # for whoever takes samples

    @cached_property
    def groups(self) -> list[list[bool]]:
        """A mask for each owner and set of replicas."""
        keys = [entry[1:3] for entry in self.entries]
        return [[key == group for key in keys] for group in dict.fromkeys(keys)]

    @cached_property
    def owners(self) -> set[str]:
        return {owner for _, owner, _, _ in self.entries}

    def where(self, mask: Sequence[bool]) -> "TensorKeys":
        if (part := _rosters.get(key := (self, bytes(mask)))) is None:
            part = _rosters.keep(key, intern_keys(tuple(compress(self.entries, mask))), len(mask))
        return part


def intern_keys(entries: tuple[TensorKey, ...]) -> TensorKeys:
    return _rosters.get(entries) or _rosters.keep(entries, TensorKeys(entries), len(entries))


class TensorList:
    """Like a Named, it must not outlive the probe's call."""

    __slots__ = ("parameters", "roster", "tensors")

    def __init__(
        self, roster: TensorKeys, tensors: list[torch.Tensor], parameters: Sequence[Any] = ()
    ) -> None:
        self.roster, self.tensors = roster, tensors
        self.parameters = parameters  # as in Named, or empty if there are none

    @classmethod
    def of(cls, tensors: Iterable[NamedTensor]) -> "TensorList":
        if type(tensors) is TensorList:
            return tensors
        entries, found, parameters = [], [], []
        for name, tensor, owner, replicas, placement, parameter in tensors:
            entries.append((name, owner, replicas, placement))
            found.append(tensor)
            parameters.append(parameter)
        return cls(intern_keys(tuple(entries)), found, parameters)

    @classmethod
    def joined(cls, parts: Sequence["TensorList"]) -> "TensorList":
        """Of listings without `parameters`."""
        if len(parts) == 1:
            return parts[0]
        if (roster := _rosters.get(key := (None, *[part.roster for part in parts]))) is None:
            entries = tuple(chain.from_iterable(part.roster.entries for part in parts))
            roster = _rosters.keep(key, intern_keys(entries), len(entries))
        return cls(roster, [tensor for part in parts for tensor in part.tensors])

    def where(self, mask: Sequence[bool]) -> "TensorList":
        if all(mask):
            return self
        tensors, parameters = compress(self.tensors, mask), compress(self.parameters, mask)
        return TensorList(self.roster.where(mask), list(tensors), list(parameters))

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[NamedTensor]:
        parameters = self.parameters or [None] * len(self.tensors)
        for (name, owner, replicas, placement), tensor, parameter in zip(
            self.roster.entries, self.tensors, parameters, strict=True
        ):
            yield NamedTensor(name, tensor, owner, replicas, placement, parameter)
