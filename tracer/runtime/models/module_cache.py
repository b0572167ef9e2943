"""A model's modules as they were last walked. To check that costs a tenth of another walk."""

import weakref
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter, call
from typing import Any, NamedTuple

from torch.nn import Module

from ranktrace._tracer.runtime.tensors.tensor_list import (
    TensorKey,
    TensorKeys,
    TensorList,
    intern_keys,
)
from ranktrace._tracer.torch_private.tensors import CHILDREN, PARAMETERS


class ModulePosition(NamedTuple):
    """Of a module in its model."""

    prefix: str
    replicas: str
    excepted: frozenset[str]  # from that promise, by their names within the promised module
    promised_prefix: int  # the length of that module's prefix


class _Known(NamedTuple):
    names: list[str]
    identities: list[int]
    mask: list[bool]  # False for None, and for the later names of a tied tensor
    roster: TensorKeys


class ModuleCache:
    def __init__(
        self, label: str, walked: Sequence[tuple[Module, ModulePosition]], *version: int
    ) -> None:
        self._label, self._version = label, version
        self._references = [weakref.ref(module) for module, _ in walked]
        self._positions = [position for _, position in walked]
        self._children = list(map(id, _contents([module for module, _ in walked], CHILDREN)))
        self._known: dict[str, _Known] = {}

    def modules(self, *version: int) -> list[Any] | None:
        """None if it is out of date. No hook tells that a child was deleted or inserted."""
        if version != self._version:
            return None
        modules = list(map(call, self._references))
        try:
            return (
                modules if list(map(id, _contents(modules, CHILDREN))) == self._children else None
            )
        except AttributeError:  # one is gone
            return None

    def tensors(self, modules: list[Any], table: str) -> TensorList:
        """The parameters or the buffers. A tied one goes by its first name, as in torch."""
        tables = list(filter(None, map(attrgetter(table), modules)))
        held = [tensor for each in tables for tensor in each.values()]
        names = [name for each in tables for name in each.keys()]  # noqa: SIM118 (TorchScript's)
        known, identities = self._known.get(table), list(map(id, held))
        if known is None or identities != known.identities or names != known.names:
            known = self._known[table] = _Known(names, identities, *self._name(modules, table))
        return TensorList(known.roster, list(compress(held, known.mask)))

    def _name(self, modules: list[Any], table: str) -> tuple[list[bool], TensorKeys]:
        entries: list[TensorKey] = []
        seen, mask = {id(None)}, []
        for module, position in zip(modules, self._positions, strict=True):
            prefix, replicas, excepted, start = position
            for name, tensor in getattr(module, table).items():
                mask.append(id(tensor) not in seen)
                if mask[-1]:
                    seen.add(id(tensor))
                    # Nobody promises that buffers are equal across ranks at all times.
                    is_promised = table == PARAMETERS and (prefix + name)[start:] not in excepted
                    entries.append((prefix + name, self._label, replicas * is_promised, None))
        return mask, intern_keys(tuple(entries))


def _contents(modules: list[Any], table: str) -> list[Any]:
    return [
        item for each in filter(None, map(attrgetter(table), modules)) for item in each.values()
    ]
