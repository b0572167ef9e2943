"""Fingerprints the same list of tensors in every step, with their layouts analysed only once.

Call everything here under `MetadataUnobserved`, so that the user's torch function modes do not see
it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.fingerprint import accelerator, host, native, tensors
from ranktrace._tracer.fingerprint.deferred import DeviceBatch, PendingFingerprints
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.readable import extent_of, is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT

Signature = tuple[tuple[Any, ...], ...]


def signature_of(plain: Sequence[torch.Tensor]) -> Signature | None:
    """Return the metadata on which a plan depends, or None if a tensor has no strides."""
    try:
        return tuple(
            [(t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.is_neg()) for t in plain]
        )
    except RuntimeError:
        return None


def suits_a_plan(plain: Sequence[torch.Tensor]) -> bool:
    """Return whether the tensors are dense, real and on one device. Their memory may be freed."""
    device = plain[0].device
    if tensors.is_on_host(device):
        has_kernel = native.available()
    else:
        has_kernel = accelerator.is_supported(device.type)
    if not has_kernel:
        return False
    return not any(
        t.device != device or t.is_neg() or t.is_complex() or t.is_quantized for t in plain
    )


class TensorPlan:
    """Fingerprints lists of tensors that have one signature. It keeps none of them alive."""

    def __init__(
        self, plain: Sequence[torch.Tensor], placements: Sequence[Placement | None]
    ) -> None:
        self._device = plain[0].device
        self._placements = placements
        is_on_host = tensors.is_on_host(self._device)
        self._jobs = host.jobs_for(plain, placements) if is_on_host else None
        self._sizes = [(extent_of(tensor) * tensor.itemsize, tensor.itemsize) for tensor in plain]
        self._checked_addresses: list[int] = []

    def run(
        self, plain: Sequence[torch.Tensor]
    ) -> tuple[bytes, bytes] | PendingFingerprints | None:
        """Fingerprint the tensors, or return None unless all are readable now.

        The result for CPU tensors is that of `native.Jobs.run`.
        """
        try:
            addresses = list(map(torch.Tensor.data_ptr, plain))
            if addresses != self._checked_addresses:  # a storage that is resized moves
                if not self._have_memory(plain, addresses):
                    return None
                self._checked_addresses = addresses
        except RuntimeError:  # sparse, or a wrapper of torch.func
            return None
        if self._jobs is not None:
            return self._jobs.run(addresses)
        if accelerator.is_capturing(self._device):
            return None
        batch = (list(range(len(plain))), DeviceBatch(plain, self._placements))
        return PendingFingerprints(np.empty(len(plain), FINGERPRINT), [batch])

    def _have_memory(self, plain: Sequence[torch.Tensor], addresses: list[int]) -> bool:
        for tensor, address, (size, itemsize) in zip(plain, addresses, self._sizes, strict=True):
            start = tensor.storage_offset() * itemsize
            is_surely_backed = (
                address != start and 0 < size <= tensor.untyped_storage().nbytes() - start
            )
            if not is_surely_backed and not is_readable(tensor):
                return False
        return True
