"""Copies tensors' bytes to host memory. A device's bytes arrive later, and nothing waits."""

import ctypes
from collections.abc import Sequence

import torch

from ranktrace._tracer.fingerprint.downloads import Downloads
from ranktrace._tracer.torch_private.tensors import operators_unobserved


class HostCopies:
    """Copies of tensors as they are now. Each tensor must be readable and `is_copyable`."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors: list[torch.Tensor] = []
        with operators_unobserved():
            self.size = sum(tensor.nbytes for tensor in tensors)
            self._downloads = Downloads([tensor for tensor in tensors if not tensor.is_cpu])
            if self._downloads.is_lost():
                return
            downloaded = iter(self._downloads.tensors)
            for tensor in tensors:
                self._tensors.append(_copy_on_host(tensor) if tensor.is_cpu else next(downloaded))

    def ready(self) -> bool:
        """Return whether all copies have arrived. Any thread may ask, at any time."""
        return self._downloads.ready()

    def is_lost(self) -> bool:
        """Return whether a device has failed, so that the copies will never be `ready`."""
        return self._downloads.is_lost()

    def buffers(self) -> list[memoryview]:
        """Return the bytes of each copy. They are valid once `ready`, while this object lives."""
        arrays = ((ctypes.c_char * t.nbytes).from_address(t.data_ptr()) for t in self._tensors)
        return [memoryview(array).cast("B") if len(array) else memoryview(b"") for array in arrays]


def is_copyable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one plain array: neither sparse nor quantized."""
    return tensor.layout is torch.strided and not tensor.is_quantized


def _copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
