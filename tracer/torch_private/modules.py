"""Private parts of `nn.Module`.

A module's dictionaries are read directly, because the public iterators are slow and frameworks
override them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

# The attributes in which torch's own wrappers keep the user's module.
COMPILED = "_orig_mod"
WRAPPED_MODULE_ATTRIBUTES = frozenset(
    {COMPILED, "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)
# The attributes that hold a module's dictionaries.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
CHILDREN = "_modules"

DROPOUT_CLASS = torch.nn.modules.dropout._DropoutNd
NORMALISATION_CLASS = torch.nn.modules.batchnorm._NormBase
CONVERT_TENSORS = "_apply"  # the method behind `to`, `half`, `cuda` and the like


def own_parameters(module: Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """Return a module's named parameters, without those of its children."""
    return module._parameters.items()


def own_buffers(module: Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """Return a module's named buffers, without those of its children."""
    return module._buffers.items()


def own_tensors(module: Module) -> list[tuple[str, torch.Tensor]]:
    """Return a module's named parameters and buffers, without those that are None."""
    named = [*own_parameters(module), *own_buffers(module)]
    return [(name, tensor) for name, tensor in named if tensor is not None]


def own_tensor(module: Module, name: str) -> torch.Tensor | None:
    """Return a module's parameter or buffer of this name, if it has one."""
    for table in (module._parameters, module._buffers):
        if name in table:  # TorchScript's tables have no `get`
            return table[name]
    return None


def children(module: Module) -> Iterable[tuple[str, Module | None]]:
    """Return a module's direct children with their names."""
    return module._modules.items()


def children_by_name(module: Module) -> Any:
    """Return the mapping of a module's direct children. TorchScript's is not a `dict`."""
    return module._modules


def module_tables(module: Module) -> list[dict[str, Any]]:
    """Return the dictionaries of a module's parameters, buffers and children."""
    tables = (vars(module).get(name) for name in (PARAMETERS, BUFFERS, CHILDREN))
    return [table for table in tables if isinstance(table, dict)]


def is_data_parallel_replica(module: Module) -> bool:
    """Return whether a module is one of the copies that `nn.DataParallel` makes for each call."""
    return "_is_replica" in vars(module)
