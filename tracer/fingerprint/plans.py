"""Fingerprints the same list of tensors in every step, with their layouts analysed only once.

Call everything here under `MetadataUnobserved`, so that the user's torch function modes do not see
it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ranktrace._tracer.fingerprint import accelerator, host, native, tensors
from ranktrace._tracer.fingerprint.deferred import DeviceBatch, DeviceReader, forms_of
from ranktrace._tracer.fingerprint.fused.choice import choice_for
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.readable import extent_of, is_readable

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
        self._reader: native.KernelJobs | DeviceReader
        if tensors.is_on_host(self._device):
            self._reader = host.jobs_for(plain, placements)
        else:
            tiny = [position for position, tensor in enumerate(plain) if host.is_tiny(tensor)]
            self._reader = DeviceReader(self._device, forms_of(plain, placements), tiny)
        self._sizes = [(extent_of(tensor) * tensor.itemsize, tensor.itemsize) for tensor in plain]
        self._checked_addresses: list[int] = []

    def run(self, plain: Sequence[torch.Tensor]) -> tuple[bytes, bytes] | DeviceBatch | None:
        """Take the tensors' fingerprints and tiny values, or return None if the plan cannot now.

        The result for CPU tensors is that of `native.KernelJobs.run`.
        """
        try:
            addresses = list(map(torch.Tensor.data_ptr, plain))
            if addresses != self._checked_addresses:  # a storage that is resized moves
                if not self._have_memory(plain, addresses):
                    return None
                self._checked_addresses = addresses
        except RuntimeError:  # sparse, or a wrapper of torch.func
            return None
        if not isinstance(self._reader, DeviceReader):
            return self._reader.run(addresses)
        device = self._device
        if accelerator.is_capturing(device) or choice_for(device).is_self_test_running():
            return None
        return self._reader.start(plain)

    def _have_memory(self, plain: Sequence[torch.Tensor], addresses: list[int]) -> bool:
        for tensor, address, (size, itemsize) in zip(plain, addresses, self._sizes, strict=True):
            start = tensor.storage_offset() * itemsize
            is_surely_backed = (
                address != start and 0 < size <= tensor.untyped_storage().nbytes() - start
            )
            if not is_surely_backed and not is_readable(tensor):
                return False
        return True
