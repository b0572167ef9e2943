"""The private torch APIs that fingerprints need."""

import contextlib
from collections.abc import Iterator

import torch

_C = torch._C


class MetadataUnobserved:
    """While entered, a tensor's shape, strides and address are read without anyone's knowledge.

    This hides from `__torch_function__` and from `torch.jit.trace`, under which sizes are tensors.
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
    """While entered, no mode, transform, tracer, autocast or autograd takes part in operators."""
    with (
        MetadataUnobserved(),
        _C._DisableTorchDispatch(),
        _C._DisableFuncTorch(),
        _C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def has_torch_dispatch(tensor: torch.Tensor) -> bool:
    """Whether Python code stands between this tensor and its values, as in DTensor."""
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as stored. The public accessors refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


def is_wrapped_by_transform(tensor: torch.Tensor) -> bool:
    """Whether vmap, grad or functionalisation made this tensor to stand for another."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
