"""Copies of tensors' bytes on the host. A device's arrive later, and nothing waits for them."""

import ctypes
from collections.abc import Hashable, Sequence

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_STACKED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32)


class HostCopies:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """Each must be readable and `is_copyable`."""
        with operators_unobserved():
            stacked = _start_stacked_copies(tensors)
            self._tensors = [
                stacked[position] if position in stacked else _start_copy(tensor)
                for position, tensor in enumerate(tensors)
            ]
            self.size = sum(tensor.nbytes for tensor in self._tensors)
            devices = {tensor.device for tensor in tensors if not _is_on_host(tensor)}
        self._events = [(device, accelerator.record_event(device)) for device in devices]

    def ready(self) -> bool:
        self._events = [
            (device, event)
            for device, event in self._events
            if not accelerator.has_passed(device, event, self._tensors)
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


def _start_stacked_copies(tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By position. Tiny ones that are alike, such as counters and scalars, share one transfer."""
    alike: dict[Hashable, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if not _is_on_host(tensor) and tensor.nbytes <= TINY_BYTES and tensor.dtype in _STACKED:
            alike.setdefault((tensor.device, tensor.dtype, tensor.shape), []).append(position)
    copies: dict[int, torch.Tensor] = {}
    for positions in alike.values():
        if len(positions) > 2:
            stack = torch.stack([tensors[position] for position in positions]).contiguous()
            copies.update(zip(positions, accelerator.start_download(stack).unbind(), strict=True))
    return copies


def _start_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_on_host(tensor):
        return accelerator.start_download(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
