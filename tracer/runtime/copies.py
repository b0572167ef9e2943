"""Copies of tensors' bytes on the host. A device's arrive later, and nothing waits for them."""

import ctypes
from collections.abc import Sequence

import torch

from ..fingerprint import accelerator
from ..torch_private import operators_unobserved


class Copies:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """Each must be readable and `is_copyable`."""
        with operators_unobserved():
            self._tensors = [_start_copy(tensor) for tensor in tensors]
            self.size = sum(tensor.nbytes for tensor in self._tensors)
            devices = {tensor.device for tensor in tensors if not _is_on_host(tensor)}
        self._events = [(device, accelerator.record_event(device)) for device in devices]

    def ready(self) -> bool:
        # Even asking about an event spoils a graph capture.
        self._events = [
            (device, event)
            for device, event in self._events
            if accelerator.is_capturing(device) or not event.query()
        ]
        return not self._events

    def buffers(self) -> list[memoryview]:
        """Valid once it is `ready`, and for as long as this object lives."""
        arrays = ((ctypes.c_char * t.nbytes).from_address(t.data_ptr()) for t in self._tensors)
        return [memoryview(array).cast("B") if len(array) else memoryview(b"") for array in arrays]


def is_copyable(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _start_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_on_host(tensor):
        return accelerator.start_download(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
