"""Reads the parameters and settings of an optimizer, whether or not it is a torch `Optimizer`."""

import inspect
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ranktrace._tracer.runtime.process.stacks import is_users_class, users_frames
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.distributed import dtensor_local

Group = dict[str, Any]

_MAX_PARAMETERS = 10_000  # in one attribute of an optimizer that has no `param_groups`


def groups_of(optimizer: Any) -> list[Group]:
    """Return the live parameter groups. An optimizer without any has its attributes as one."""
    groups = getattr(optimizer, "param_groups", None)
    if isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
        return groups
    return [vars(optimizer)]


def parameters_in(group: Group) -> list[torch.Tensor]:
    """Return the trainable tensors of a group, each once."""
    values = [group["params"]] if isinstance(group.get("params"), list) else group.values()
    by_id = {}
    for value in values:
        if issubclass(type(value), Module):
            tensors = list(value.parameters())
        else:
            tensors = [named.tensor for named in tensors_in(value, most=_MAX_PARAMETERS)]
        for tensor in tensors:
            if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
                by_id[id(tensor)] = tensor
    return list(by_id.values())


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    """Return the trainable tensors of all groups."""
    parameters = []
    for group in groups_of(optimizer):
        parameters += parameters_in(group)
    return parameters


def tensors_held(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """Yield the tensors in an optimizer's attributes, state and groups, if given its `vars`."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple) and depth >= 0:
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_held(item, depth - 1)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor itself, without autograd."""
    if hasattr(type(tensor), "device_mesh"):
        local = dtensor_local(tensor)
        return torch.empty(0) if local is None else local.detach()
    return tensor.detach()


def number(value: Any) -> float | None:
    """Return a setting as a float, if it is a number or a tensor of one."""
    if type(value) is torch.Tensor and value.dim() == 0 and not value.is_complex():
        return float(value.detach())
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    return None


def is_torchs_own(kind: type) -> bool:
    """Return whether a class is one of `torch.optim`."""
    return kind.__module__.startswith("torch.optim.")


def torch_parent(kind: type) -> Any:
    """Return the class of `torch.optim` that this one extends. `Optimizer` does not count."""
    for base in kind.__mro__:
        if is_torchs_own(base) and base is not torch.optim.Optimizer:
            return base
    return None


def plain_optimizers() -> list[Any]:
    """Return the running code's objects that have a `step` method and hold trainable tensors."""
    by_id = {}
    for value in _users_objects():
        is_steppable = inspect.isfunction(inspect.getattr_static(type(value), "step", None))
        if is_steppable and not issubclass(type(value), Module | torch.optim.Optimizer):
            step = type(value).step
            if len(inspect.signature(step).parameters) <= 2 and parameters_of(value):
                by_id[id(value)] = value
    return list(by_id.values())


def _users_objects() -> Iterator[Any]:
    """Yield the instances of the user's classes that are variables, or attributes of those."""
    for frame in users_frames():
        for variable in [*frame.f_locals.values(), *frame.f_globals.values()]:
            if _is_users_object(variable):
                yield variable
                yield from filter(_is_users_object, vars(variable).values())


def _is_users_object(value: Any) -> bool:
    return is_users_class(type(value)) and hasattr(value, "__dict__")
