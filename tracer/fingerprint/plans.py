"""Fingerprints of the same kinds of tensor again and again, with the thinking done once.

Use all of this with the tensors' metadata unobserved.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.fingerprint import accelerator, host, native, tensors
from ranktrace._tracer.fingerprint.deferred import DeviceBatch, Pending
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.readable import extent_of, is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT

Signature = tuple[tuple[Any, ...], ...]


def signature_of(plain: Sequence[torch.Tensor]) -> Signature | None:
    """All that a plan depends on. None if a tensor has no strides."""
    try:
        return tuple(
            [(t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.is_neg()) for t in plain]
        )
    except RuntimeError:
        return None


def suits_a_plan(plain: Sequence[torch.Tensor]) -> bool:
    """Dense and real, in one place. Their memory may be missing."""
    device = plain[0].device
    return (
        native.available() if tensors.is_on_host(device) else accelerator.is_supported(device.type)
    ) and not any(
        t.device != device or t.is_neg() or t.is_complex() or t.is_quantized for t in plain
    )


class TensorPlan:
    """For tensors of one signature, which `suits_a_plan`. It keeps none of them."""

    def __init__(
        self, plain: Sequence[torch.Tensor], placements: Sequence[Placement | None]
    ) -> None:
        self._device, self._placements = plain[0].device, placements
        is_on_host = tensors.is_on_host(self._device)
        self._jobs = host.jobs_for(plain, placements) if is_on_host else None
        self._sizes = [(extent_of(tensor) * tensor.itemsize, tensor.itemsize) for tensor in plain]
        self._checked: list[int] = []

    def run(self, plain: Sequence[torch.Tensor]) -> tuple[bytes, bytes] | Pending | None:
        """On the host, as `native.Jobs` gives them. None unless all are readable now."""
        try:
            addresses = list(map(torch.Tensor.data_ptr, plain))
            if addresses != self._checked:  # a storage that is resized moves
                if not self._have_memory(plain, addresses):
                    return None
                self._checked = addresses
        except RuntimeError:  # sparse, or a wrapper of torch.func
            return None
        if self._jobs is not None:
            return self._jobs.run(addresses)
        if accelerator.is_capturing(self._device):
            return None
        batch = (list(range(len(plain))), DeviceBatch(plain, self._placements))
        return Pending(np.empty(len(plain), FINGERPRINT), [batch])

    def _have_memory(self, plain: Sequence[torch.Tensor], addresses: list[int]) -> bool:
        for tensor, address, (size, itemsize) in zip(plain, addresses, self._sizes, strict=True):
            start = tensor.storage_offset() * itemsize
            is_clear = address != start and 0 < size <= tensor.untyped_storage().nbytes() - start
            if not is_clear and not is_readable(tensor):
                return False
        return True
