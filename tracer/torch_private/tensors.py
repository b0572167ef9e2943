"""Private torch APIs for inspecting tensors, and for doing so without the program noticing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_C: Any = torch._C


class MetadataUnobserved:
    """A context in which reading a tensor's shape, strides or address triggers no other code.

    It turns off `__torch_function__`, and `torch.jit.trace`, under which sizes are tensors.
    It is a class because a generator would cost more than the reads that it guards.
    """

    __slots__ = ("_no_torch_function", "_tracing_state")

    def __enter__(self) -> None:
        self._no_torch_function = _C.DisableTorchFunction()
        self._no_torch_function.__enter__()
        self._tracing_state = _C._get_tracing_state()
        if self._tracing_state is not None:
            _C._set_tracing_state(None)

    def __exit__(self, *exception: object) -> None:
        if self._tracing_state is not None:
            _C._set_tracing_state(self._tracing_state)
        self._no_torch_function.__exit__(None, None, None)


@contextlib.contextmanager
def operators_unobserved() -> Iterator[None]:
    """Run operators without any dispatch mode, transform, tracer, autocast or autograd."""
    with (
        MetadataUnobserved(),
        _C._DisableTorchDispatch(),
        _C._DisableFuncTorch(),
        _C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def is_view(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a view of another."""
    return tensor._base is not None


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """Return the base of a view, or the tensor itself if it is not a view."""
    return tensor if tensor._base is None else tensor._base


def times_written(tensor: torch.Tensor) -> int:
    """Return how often a tensor was changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: torch.Tensor) -> int:
    """Return a number that all views of one storage share, for as long as the storage lives."""
    return int(tensor.untyped_storage()._cdata)


def pin_storage_key(tensor: torch.Tensor) -> StorageWeakRef:
    """Return a reference that keeps a `storage_key` from being reused, but holds no memory."""
    return StorageWeakRef(tensor.untyped_storage())


def has_torch_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether Python code handles this tensor's operators, as in DTensor."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def is_wrapper_subclass(kind: type) -> bool:
    """Return whether a tensor class defines its own `__torch_dispatch__`."""
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def is_wrapped_by_transform(tensor: torch.Tensor) -> bool:
    """Return whether vmap, grad or functionalisation made this tensor to stand for another."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def is_inside_transform() -> bool:
    """Return whether this code runs under `vmap`, `grad` or another transform of `torch.func`."""
    return bool(_C._are_functorch_transforms_active())


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values. The public accessors refuse an uncoalesced one."""
    return tensor._indices(), tensor._values()
