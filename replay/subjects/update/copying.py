"""Copies an optimizer and all that it holds, with stand-ins for its tensors.

The constructor is not called, so this works for any arguments, and for wrappers too.
"""

import argparse
import enum
import functools
import logging
import numbers
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ranktrace._replay.subjects.isolation import is_dense
from ranktrace._replay.subjects.update.optimizers import local_part, parameters_of
from ranktrace._replay.subjects.update.torch_private import is_hook_table
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.process.stacks import is_users_class
from ranktrace._tracer.torch_private.tensors import storage_key

Convert = Callable[[torch.Tensor], torch.Tensor]

# Up to this many elements in all, weights keep their shapes, on which an optimizer may rely.
_MAX_ELEMENTS = 20_000
_SMALLEST_SIZE = 8  # of a dimension that is shortened
_MAX_OBJECTS = 50_000  # beyond this an optimizer refers to a dataset or a whole trainer
_SHARED_TYPES = (
    type(None),
    numbers.Number,
    str,
    bytes,
    range,
    type,
    enum.Enum,
    functools.partial,
    logging.Logger,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    torch.dtype,
    torch.Size,
)
_COPIED_TYPES = (Optimizer, Module, argparse.Namespace, types.SimpleNamespace)


def shrunk_copy(optimizer: Any) -> Any:
    """Return a copy on the CPU. Unless the weights are few, each tensor is cut to its corner."""
    weights = [local_part(parameter) for parameter in parameters_of(optimizer)]
    new_sizes: dict[int, int] = {}
    if sum(weight.numel() for weight in weights) > _MAX_ELEMENTS:
        # Sizes keep their order, so that a tall matrix stays tall and unequal shapes stay unequal.
        sizes = {size for weight in weights for size in weight.shape if size >= _SMALLEST_SIZE}
        for place, size in enumerate(sorted(sizes)):
            new_sizes[size] = _SMALLEST_SIZE + place

    def shrink(tensor: torch.Tensor) -> torch.Tensor:
        corner = tuple(slice(new_sizes.get(size)) for size in tensor.shape)
        if tensor[corner].numel() > _MAX_ELEMENTS * _SMALLEST_SIZE:
            raise CannotRun("it holds a large tensor that has the shape of no weight")
        return tensor[corner].to("cpu", copy=True, memory_format=torch.contiguous_format)

    return copy_with(optimizer, shrink)


def copy_with(optimizer: Any, convert: Convert) -> Any:
    """Return a copy whose tensors are the results of `convert`, which must not return a view."""
    return _Copier(parameters_of(optimizer), convert).copy(optimizer)


class _Copier:
    def __init__(self, parameters: list[torch.Tensor], convert: Convert) -> None:
        self._convert = convert
        self._copies: dict[int, Any] = {}  # by the original's id
        self._converted: dict[tuple[Any, ...], torch.Tensor] = {}  # by place in memory
        self._storages: set[int] = set()
        self._parameter_ids = set(map(id, parameters))
        for parameter in parameters:
            self.copy(parameter)

    def copy(self, value: Any) -> Any:
        if type(value) is int and value in self._parameter_ids:  # as in `state[id(parameter)]`
            return id(self._copies[value])
        if isinstance(value, _SHARED_TYPES):
            return value
        if id(value) not in self._copies:
            if len(self._copies) > _MAX_OBJECTS:
                raise CannotRun("it refers to too many objects to be copied")
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._new_tensor(value)
        if isinstance(value, dict):
            table = kind(value.default_factory) if isinstance(value, defaultdict) else kind()
            self._copies[id(value)] = table
            for key, item in value.items():
                table[self.copy(key)] = self.copy(item)
            return table
        if kind in (list, tuple, set, frozenset):
            return kind(map(self.copy, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return torch.Generator().manual_seed(value.initial_seed())
        is_users = is_users_class(kind) and hasattr(value, "__dict__")
        if is_users or isinstance(value, _COPIED_TYPES):
            return self._new_object(value)
        raise CannotRun(f"it holds a {kind.__name__}, which cannot be copied")

    def _new_object(self, value: Any) -> Any:
        kind: Any = type(value)
        made = self._copies[id(value)] = kind.__new__(kind)
        for name, item in vars(value).items():
            if is_hook_table(name):
                vars(made)[name] = type(item)()
            elif name != "step" or not callable(item):  # a scheduler's `step` calls the original
                vars(made)[name] = self.copy(item)
        return made

    def _new_tensor(self, original: torch.Tensor) -> torch.Tensor:
        """Tensors that are the same memory stay so, since that may be the optimizer's fault."""
        tensor = local_part(original)
        if not is_dense(tensor):
            raise CannotRun("it holds a tensor that is not dense")
        is_parameter = id(original) in self._parameter_ids
        storage = storage_key(tensor)
        place = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if place in self._converted and is_parameter and tensor.numel():
            raise CannotRun("two of its parameters are the same memory")
        if place not in self._converted:
            # Parameters may be parts of one flat tensor, as under FSDP.
            if storage in self._storages and not is_parameter:
                raise CannotRun("it holds views into a flat buffer")
            self._storages.add(storage)
            self._converted[place] = self._convert(tensor)
        made = self._converted[place].detach()
        if isinstance(original, Parameter):
            made = Parameter(made, requires_grad=False)
        for name, mark in vars(original).items():  # programs mark parameters for their optimizer
            if isinstance(mark, numbers.Number | str):
                setattr(made, name, mark)
        return made.requires_grad_(is_parameter)
