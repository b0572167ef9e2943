"""Copies a module, and runs the copy in eval mode.

`copy.deepcopy` would fail on weights that hooks compute, and would copy the whole trainer that a
module refers to. So only modules, their tensors and their containers are copied.
"""

import copy
import io
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module, Parameter

from ranktrace._replay.subjects.isolation import is_dense, isolated
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.tensors.named import tensors_in

_MAX_DEPTH = 3  # of containers inside a module or an input
_MAX_ITEMS = 10_000  # a longer container is data, which a forward pass does not change


def copy_module(module: Module, clone: Callable[[torch.Tensor], torch.Tensor]) -> Module:
    """Return a copy whose tensors are the results of `clone`, with all its layers in eval mode."""
    if isinstance(module, torch.jit.ScriptModule):
        loaded: Module = torch.jit.load(io.BytesIO(module.save_to_buffer()))
        return loaded.eval() if hasattr(loaded, "training") else loaded
    copies: dict[int, Any] = {}

    def copied(value: Any, depth: int) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, torch.jit.ScriptModule):
            copies[id(value)] = copy_module(value, clone)
        elif isinstance(value, Module):
            made = copies[id(value)] = object.__new__(type(value))
            vars(made).update({name: copied(item, 0) for name, item in vars(value).items()})
            vars(made)["training"] = False
        elif isinstance(value, torch.Tensor):
            if not is_dense(value) and not value.is_sparse and not value.is_sparse_csr:
                raise CannotRun("it holds tensors that are sharded or quantised")
            copies[id(value)] = clone(value)
            if isinstance(value, Parameter):
                copies[id(value)] = Parameter(copies[id(value)], requires_grad=False)
        elif isinstance(value, types.MethodType) and isinstance(value.__self__, Module):
            return types.MethodType(value.__func__, copied(value.__self__, 0))
        elif isinstance(value, list | dict) and depth < _MAX_DEPTH and len(value) < _MAX_ITEMS:
            container = copies[id(value)] = copy.copy(value)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                item = copied(value[key], depth + 1)
                if item is not value[key]:
                    container[key] = item
        return copies.get(id(value), value)

    made_module: Module = copied(module, 0)
    return made_module


def is_plain_input(value: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether an argument can be given again. A cache of keys and values cannot."""
    if isinstance(value, torch.Tensor):
        return is_dense(value) or value.layout is not torch.strided
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(is_plain_input(item, depth - 1) for item in items)
    return value is None or isinstance(value, int | float | str)


def map_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a plain input with each tensor converted."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(item, convert) for item in value)
    return value


def float_outputs(output: Any) -> list[torch.Tensor]:
    """Return the floating-point tensors of a module's output. A distribution gives its own."""
    if isinstance(output, torch.distributions.Distribution):
        output = vars(getattr(output, "base_dist", output))
    tensors = [named.tensor for named in tensors_in(output)]
    return [
        each for each in tensors if is_dense(each) and each.is_floating_point() and each.numel()
    ]


def run_copy(
    module: Module, inputs: tuple[Any, Any], live: Iterable[torch.Tensor], seed: int = 0
) -> list[torch.Tensor]:
    """Return the outputs of a copy for arguments and keywords. Raise `CannotRun` if it fails."""
    weight = next((each for each in module.parameters() if each.is_floating_point()), None)

    def prepared(tensor: torch.Tensor) -> torch.Tensor:
        if weight is None:
            return tensor.clone()
        dtype = weight.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(weight.device, dtype, copy=True)

    args, kwargs = map_tensors(inputs, prepared)
    # A forward pass may change buffers and attributes, and the next must find them as they were.
    buffers = set(map(id, module.buffers()))
    fresh = copy_module(module, lambda tensor: tensor.clone() if id(tensor) in buffers else tensor)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    try:
        with isolated("the model", live), torch.no_grad():
            return float_outputs(fresh(*args, **kwargs))
    except CannotRun:
        raise
    except Exception as error:
        name = type(module).__name__
        raise CannotRun(f"a copy of {name} fails with {type(error).__name__}") from error
