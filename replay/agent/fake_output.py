"""Stands in for a model's output in dry steps, with copies of an output that it really gave."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

# Tensors that are nested deeper than this in an output are passed on as they are.
_MAX_DEPTH = 4
# A half is valid as a probability, as a standard deviation and as the argument of a logarithm.
_FILL_VALUE = 0.5


class FakeOutput:
    """A real output of a model, with its tensors detached from the autograd graph."""

    def __init__(self, output: Any) -> None:
        self._differentiable: set[str] = set()  # the names of the tensors that required a gradient
        self._template = _map_tensors(output, self._detach)

    def make(self) -> Any:
        """Return a fresh copy, on which the script can compute a loss and call backward."""
        return _map_tensors(self._template, self._copy)

    def reshape(self, shapes: dict[str, list[int]]) -> None:
        """Give the named tensors other shapes from now on, as for a shorter batch."""

        def reshaped(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in shapes or list(tensor.shape) == shapes[name]:
                return tensor
            if type(tensor) is not torch.Tensor:  # the recorded shape is that of a shard
                return tensor
            return tensor.new_full(shapes[name], _FILL_VALUE if tensor.is_floating_point() else 0)

        self._template = _map_tensors(self._template, reshaped)

    def _detach(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            self._differentiable.add(name)
        return tensor.detach()

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in self._differentiable:
            tensor = tensor.detach().requires_grad_()
        return tensor.clone()


def _map_tensors(
    value: Any,
    convert: Callable[[str, torch.Tensor], torch.Tensor],
    name: str = "",
    depth: int = 0,
) -> Any:
    """Copy a nested value with each tensor converted. Tensors are named as the recorder does."""
    if isinstance(value, torch.Tensor):
        return convert(name or "0", value)
    if depth == _MAX_DEPTH:
        return value

    def map_item(key: Any, item: Any) -> Any:
        return _map_tensors(item, convert, f"{name}.{key}" if name else str(key), depth + 1)

    if isinstance(value, list | tuple):
        items = [map_item(index, item) for index, item in enumerate(value)]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_item(key, item)
        return mapping
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        record = copy.copy(value)
        vars(record).update({key: map_item(key, item) for key, item in vars(value).items()})
        return record
    return value
