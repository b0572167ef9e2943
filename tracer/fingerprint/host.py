"""Fingerprints of dense CPU tensors, read straight from their memory."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._tracer.fingerprint import native, reference
from ranktrace._tracer.fingerprint.dtypes import dtype_name, element_of
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.fingerprint.walk import StridedWalk
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES


def fingerprint(
    tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
) -> NDArray[np.void]:
    """Return one FINGERPRINT row for each tensor. The tensors must be `materialised`."""
    if native.available():
        return by_kernel(tensors, placements)
    return by_reference(tensors, placements)


def by_kernel(
    tensors: Sequence[torch.Tensor],
    placements: Sequence[Placement | None],
    variant: native.InstructionSet | None = None,
) -> NDArray[np.void]:
    addresses = [tensor.data_ptr() for tensor in tensors]
    rows, _ = jobs_for(tensors, placements, variant).run(addresses)
    return np.frombuffer(bytearray(rows), FINGERPRINT)


def jobs_for(
    tensors: Sequence[torch.Tensor],
    placements: Sequence[Placement | None],
    variant: native.InstructionSet | None = None,
) -> native.KernelJobs:
    """Describe the tensors' sizes, dtypes and layouts to the C kernel."""
    jobs = []
    for tensor, placement in zip(tensors, placements, strict=True):
        encoding, parts = element_of(tensor.dtype)
        layout: tuple[int, ...] = native.PLAIN_LAYOUT
        if not tensor.is_contiguous():
            layout = _layout(placement, tensor.shape, tensor.stride(), parts)
        elif placement is not None:
            layout = _layout(placement, tensor.shape, None, parts)
        jobs.append((tensor.numel() * parts, encoding, *layout))
    return native.KernelJobs(jobs, sum(map(is_tiny, tensors)), variant)


def is_tiny(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is small enough for the trace to store its values."""
    return 0 < tensor.numel() * tensor.itemsize <= TINY_BYTES


def padded_value(tensor: torch.Tensor) -> bytes:
    """Return a tiny tensor's bytes as the trace stores them: in row-major order, then zeros."""
    return raw_view(tensor).tobytes().ljust(TINY_BYTES, b"\0")


def by_reference(
    tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
) -> NDArray[np.void]:
    rows = [
        reference.fingerprint(raw_view(tensor), placement, dtype_name(tensor.dtype))
        for tensor, placement in zip(tensors, placements, strict=True)
    ]
    return np.array(rows, dtype=FINGERPRINT)


def raw_view(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a read-only array of raw elements that shares the tensor's memory.

    `Tensor.numpy()` would make the storage non-resizable for good, and FSDP resizes it.
    """
    size = tensor.itemsize
    raw = np.dtype(f"u{size}" if size <= 8 else f"V{size}")
    if tensor.numel() == 0:
        return np.empty(0, dtype=raw)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": raw.str,
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


@functools.lru_cache(maxsize=16384)
def _layout(
    placement: Placement | None,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    parts: int,
) -> tuple[int, ...]:
    offsets = None if strides is None else StridedWalk.over(0, shape, strides).split(parts)
    return native.layout(whole_indices(placement, shape).split(parts), offsets)
