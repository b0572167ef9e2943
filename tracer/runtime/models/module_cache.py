"""Caches the modules and tensor names of a model, for `ModelCatalog`.

A model's tensors are listed several times in each step. Checking that nothing has changed costs a
tenth of another walk, because `map`, `filter` and `compress` loop in C.
"""

import weakref
from collections.abc import Mapping, Sequence
from itertools import compress
from operator import attrgetter, call
from typing import Any, NamedTuple

from torch.nn import Module

from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.runtime.tensors.named import Scattered
from ranktrace._tracer.runtime.tensors.tensor_list import (
    KeyEntry,
    TensorKeys,
    TensorList,
    intern_keys,
)
from ranktrace._tracer.torch_private.modules import CHILDREN, PARAMETERS


class ParameterLayout(NamedTuple):
    """The ranks that hold the same values of a plain tensor, and where those lie in the whole."""

    replicas: str
    placement: Placement | Scattered | None


class ModulePosition(NamedTuple):
    """Where a module lies in its model, and which ranks replicate it."""

    prefix: str  # of the names of its tensors
    replicas: str
    excepted: frozenset[str]  # not replicated; named within the module that was declared replicated
    replicated_from: int  # the length of that module's prefix
    layouts: Mapping[int, ParameterLayout]  # as in `Replication`


class _CachedNames(NamedTuple):
    """The names of the parameters or the buffers, and what must stay equal for them to hold."""

    own_names: list[str]
    tensor_ids: list[int]
    mask: list[bool]  # False for None, and for the later names of a tied tensor
    keys: TensorKeys


class ModuleCache:
    """The result of one walk over a model. It holds for as long as `version` stays the same."""

    def __init__(
        self, label: str, walked: Sequence[tuple[Module, ModulePosition]], *version: int
    ) -> None:
        modules = [module for module, _ in walked]
        self._label = label
        self._version = version
        self._references = [weakref.ref(module) for module in modules]
        self._positions = [position for _, position in walked]
        self._child_ids = _child_ids(modules)
        self._names: dict[str, _CachedNames] = {}

    def modules(self, *version: int) -> list[Any] | None:
        """Return the modules, or None if the cache is out of date."""
        if version != self._version:
            return None
        modules = list(map(call, self._references))
        try:
            child_ids = _child_ids(modules)
        except AttributeError:  # a module is gone
            return None
        # No hook tells that a child was deleted or inserted, so the version does not show it.
        return modules if child_ids == self._child_ids else None

    def tensors(self, modules: list[Any], table: str) -> TensorList:
        """Return the PARAMETERS or BUFFERS. A tied tensor goes by its first name, as in torch."""
        tensors: list[Any] = []
        own_names: list[str] = []
        for own in filter(None, map(attrgetter(table), modules)):
            tensors += own.values()
            own_names += own.keys()  # TorchScript's tables cannot be iterated directly
        tensor_ids = list(map(id, tensors))
        cached = self._names.get(table)
        if cached is None or tensor_ids != cached.tensor_ids or own_names != cached.own_names:
            mask, keys = self._name_tensors(modules, table)
            cached = self._names[table] = _CachedNames(own_names, tensor_ids, mask, keys)
        return TensorList(cached.keys, list(compress(tensors, cached.mask)))

    def _name_tensors(self, modules: list[Any], table: str) -> tuple[list[bool], TensorKeys]:
        entries: list[KeyEntry] = []
        mask = []
        seen = {id(None)}
        for module, position in zip(modules, self._positions, strict=True):
            for own_name, tensor in getattr(module, table).items():
                is_new = id(tensor) not in seen
                mask.append(is_new)
                if not is_new:
                    continue
                seen.add(id(tensor))
                name = position.prefix + own_name
                is_excepted = name[position.replicated_from :] in position.excepted
                # Nobody promises that buffers are equal across ranks at all times.
                replicas = position.replicas if table == PARAMETERS and not is_excepted else ""
                replicas, placement = position.layouts.get(id(tensor), (replicas, None))
                entries.append((name, self._label, replicas, placement))
        return mask, intern_keys(tuple(entries))


def _child_ids(modules: list[Any]) -> list[int]:
    found: list[Any] = []
    for own_children in filter(None, map(attrgetter(CHILDREN), modules)):
        found += own_children.values()
    return list(map(id, found))
