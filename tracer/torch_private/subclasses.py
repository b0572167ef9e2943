"""Private torch APIs for finding the plain tensors inside a wrapper subclass."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_C: Any = torch._C

# By a wrapper's class and its attributes that hold tensors.
_inner_names: dict[Hashable, list[str]] = {}


def inner_tensors(wrapper: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors that a wrapper names in `__tensor_flatten__`, by attribute.

    Wrappers among them are opened in turn. There are none if it lacks that method, or if a
    collective may still be writing them.
    """
    kind = type(wrapper)
    if not hasattr(kind, "__tensor_flatten__") or kind.__name__ == "AsyncCollectiveTensor":
        return {}
    if kind.__name__ == "NestedTensor":  # it is ragged, and has no shape that a trace could hold
        return {}
    attributes = vars(wrapper)
    held = [name for name, value in attributes.items() if isinstance(value, torch.Tensor)]
    key = (kind, *held)
    if key not in _inner_names:
        _inner_names[key] = _flatten(wrapper)
    found = {}
    for name in _inner_names[key]:
        inner = getattr(wrapper, name, None)
        # TransformerEngine keeps the memory of a transposed copy that is out of date.
        is_stale = name == "_transpose" and attributes.get("_transpose_invalid")
        if not isinstance(inner, torch.Tensor) or is_stale:
            continue
        deeper = inner_tensors(inner)
        if not deeper:
            found[name] = inner
        for path, tensor in deeper.items():
            found[f"{name}.{path}"] = tensor
    return found


def _flatten(wrapper: Any) -> list[str]:
    try:
        with _C._EnableTorchFunction(), _TensorsAreTrue():
            names, _ = wrapper.__tensor_flatten__()
    except NotImplementedError:  # as torchao's base class raises
        return []
    return list(names)


class _TensorsAreTrue(TorchFunctionMode):
    """torchao's float8 weight asks `if scale:` to see if it has one, which waits for the device."""

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__bool__:
            return True
        with _C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))
