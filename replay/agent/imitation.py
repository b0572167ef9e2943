"""Stands in for a model's output in dry steps."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

_DEEPEST = 4


class Imitation:
    def __init__(self, output: Any) -> None:
        self._differentiable: set[str] = set()
        self._template = _mapped(output, "", self._detach, _DEEPEST)

    def reshape(self, shapes: dict[str, list[int]]) -> None:
        def fitted(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if list(tensor.shape) == shapes.get(name, list(tensor.shape)):
                return tensor
            if type(tensor) is not torch.Tensor:  # the recorded shape is a shard's
                return tensor
            # A half is a valid probability, deviation and argument of a logarithm.
            return tensor.new_full(shapes[name], 0.5 if tensor.is_floating_point() else 0)

        self._template = _mapped(self._template, "", fitted, _DEEPEST)

    def make(self) -> Any:
        return _mapped(self._template, "", self._copy, _DEEPEST)

    def _detach(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            self._differentiable.add(name)
        return tensor.detach()

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        wanted = name in self._differentiable
        return (tensor.detach().requires_grad_() if wanted else tensor).clone()


def _mapped(
    value: Any, name: str, change: Callable[[str, torch.Tensor], torch.Tensor], depth: int
) -> Any:
    """Tensors are named as the recorder names them."""
    if isinstance(value, torch.Tensor):
        return change(name or "0", value)

    def inner(key: Any, item: Any) -> Any:
        return _mapped(item, f"{name}.{key}" if name else str(key), change, depth - 1)

    if not depth:
        return value
    if isinstance(value, list | tuple):
        items = [inner(at, item) for at, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = inner(key, item)
        return twin
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        other = copy.copy(value)
        vars(other).update({key: inner(key, item) for key, item in vars(value).items()})
        return other
    return value
