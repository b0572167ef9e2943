"""Copies tensors' bytes to host memory. A device's bytes arrive later, and nothing waits."""

import ctypes
from collections.abc import Hashable, Sequence

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_STACKABLE_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
)
_MIN_STACKED = 3  # stacking is a kernel of its own, so two tensors would gain nothing


class HostCopies:
    """Copies of tensors as they are now. Each tensor must be readable and `is_copyable`."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        with operators_unobserved():
            stacked = _start_stacked_copies(tensors)
            self._tensors = []
            for index, tensor in enumerate(tensors):
                self._tensors.append(stacked[index] if index in stacked else _start_copy(tensor))
            self.size = sum(tensor.nbytes for tensor in self._tensors)
            devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._events = [(device, accelerator.record_event(device)) for device in devices]

    def ready(self) -> bool:
        """Return whether all copies have arrived."""
        pending = []
        for device, event in self._events:
            if not accelerator.has_passed(device, event, self._tensors):
                pending.append((device, event))
        self._events = pending
        return not pending

    def buffers(self) -> list[memoryview]:
        """Return the bytes of each copy. They are valid once `ready`, while this object lives."""
        arrays = ((ctypes.c_char * t.nbytes).from_address(t.data_ptr()) for t in self._tensors)
        return [memoryview(array).cast("B") if len(array) else memoryview(b"") for array in arrays]


def is_copyable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one plain array: neither sparse nor quantized."""
    return tensor.layout is torch.strided and not tensor.is_quantized


def _start_stacked_copies(tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Copy tiny tensors that are alike, such as counters, in one transfer. Return them by index."""
    alike: dict[Hashable, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            continue
        if tensor.nbytes <= TINY_BYTES and tensor.dtype in _STACKABLE_DTYPES:
            alike.setdefault((tensor.device, tensor.dtype, tensor.shape), []).append(index)
    copies: dict[int, torch.Tensor] = {}
    for indices in alike.values():
        if len(indices) >= _MIN_STACKED:
            stack = torch.stack([tensors[index] for index in indices]).contiguous()
            copies.update(zip(indices, accelerator.start_download(stack).unbind(), strict=True))
    return copies


def _start_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        return accelerator.start_download(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
