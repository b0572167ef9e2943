"""Follows the calls of modules, and names weights."""

from typing import NamedTuple

import torch
from torch.nn import Module

from ranktrace._replay.subjects.backward.storages import extent_of, is_dense
from ranktrace._replay.subjects.backward.torch_private import is_flat_parameter
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.torch_private.modules import own_parameters
from ranktrace._tracer.torch_private.tensors import storage_key


class NamedWeight(NamedTuple):
    """A weight under the name that the program gave it."""

    name: str
    tensor: torch.Tensor


class RunningModules:
    """The modules whose calls the program is inside."""

    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog
        self._running: list[tuple[Module, str]] = []  # with their paths, the innermost last

    @property
    def depth(self) -> int:
        """How many calls are open."""
        return len(self._running)

    @property
    def path(self) -> str:
        """The path of the innermost module within its model."""
        return self._running[-1][1] if self._running else ""

    def enter(self, module: Module) -> None:
        """Note that a module's call begins."""
        model, path = self._catalog.known_place(self._catalog.unwrap(module))
        if model is None and self._running:  # made on the spot, or kept outside the model
            path = f"{self.path}.<{type(module).__name__}>".removeprefix(".")
        self._running.append((module, path))

    def leave(self) -> None:
        """Note that the innermost call has ended."""
        self._running.pop()

    def name_of(self, leaf: torch.Tensor) -> str:
        """Return a weight's name. FSDP's gathered weights are in their modules only for now."""
        if self._running:
            module, _ = self._running[-1]
            for name, parameter in own_parameters(module):
                if parameter is leaf:
                    return self._qualified(module, name)
        for named in self._catalog.all_parameters():
            if named.tensor is leaf:
                return named.name
        return f"a tensor of shape {list(leaf.shape)}"

    def part_of_flat_parameter(self, tensor: torch.Tensor) -> NamedWeight | None:
        """Return the program's weight that a view of FSDP's flat parameter lies in."""
        key, extent = storage_key(tensor), extent_of(tensor)
        for running, _ in reversed(self._running):
            for module in running.modules():
                for name, held in (*own_parameters(module), *vars(module).items()):
                    if not isinstance(held, torch.Tensor) or is_flat_parameter(held):
                        continue
                    is_in_storage = is_dense(held) and storage_key(held) == key
                    if is_in_storage and extent_of(held).contains(extent):
                        return NamedWeight(self._qualified(module, name), held)
        return None

    def _qualified(self, module: Module, name: str) -> str:
        _, path = self._catalog.known_place(module)
        return f"{path}.{name}".removeprefix(".")
