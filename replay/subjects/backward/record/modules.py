"""Follows the calls of modules, and names weights."""

from collections.abc import Iterator

import torch
from torch.nn import Module

from ranktrace._replay.subjects.backward.record.storages import extent_of, is_dense
from ranktrace._replay.subjects.backward.torch_private import is_flat_parameter
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.torch_private.modules import own_parameters
from ranktrace._tracer.torch_private.tensors import storage_key

Holder = tuple[Module, str]  # a module, and the attribute in which it has a weight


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

    def holder_of(self, leaf: torch.Tensor) -> Holder | None:
        """Find a weight in the running modules. FSDP's gathered weights are there only for now."""
        for module in self._modules_nearby():
            for name, parameter in own_parameters(module):
                if parameter is leaf:
                    return module, name
        return None

    def part_of_flat_parameter(self, tensor: torch.Tensor) -> tuple[Holder, torch.Tensor] | None:
        """Return the program's weight that a view of FSDP's flat parameter lies in."""
        key, extent = storage_key(tensor), extent_of(tensor)
        for module in self._modules_nearby():
            for name, held in (*own_parameters(module), *vars(module).items()):
                if not isinstance(held, torch.Tensor) or is_flat_parameter(held):
                    continue
                is_in_storage = is_dense(held) and storage_key(held) == key
                if is_in_storage and extent_of(held).contains(extent):
                    return (module, name), held
        return None

    def name_of(self, leaf: torch.Tensor, holder: Holder | None) -> str:
        """Return a weight's name within its model."""
        if holder is not None:
            _, path = self._catalog.known_place(holder[0])
            return f"{path}.{holder[1]}".removeprefix(".")
        for named in self._catalog.all_parameters():
            if named.tensor is leaf or _is_detached_from(leaf, named.tensor):
                return named.name
        return f"a tensor of shape {list(leaf.shape)}"

    def _modules_nearby(self) -> Iterator[Module]:
        for running, _ in reversed(self._running):
            yield from running.modules()


def _is_detached_from(tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    if not is_dense(tensor) or not is_dense(parameter):
        return False
    return storage_key(tensor) == storage_key(parameter) and extent_of(tensor) == extent_of(
        parameter
    )
