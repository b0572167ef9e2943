"""Decides whether a tensor can be fingerprinted now.

Meta, fake, lazy and wrapper tensors cannot, nor those whose storage FSDP has freed, nor any on a
device that is capturing a graph.
"""

import torch
from torch.nn.parameter import is_lazy

from ranktrace._tracer.fingerprint import accelerator, sparse
from ranktrace._tracer.torch_private.tensors import (
    MetadataUnobserved,
    has_torch_dispatch,
    is_wrapped_by_transform,
    operators_unobserved,
    storage_key,
)

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_ELEMENTS_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether `fingerprint` may be given this tensor now."""
    with MetadataUnobserved():
        if type(tensor) not in PLAIN_TYPES and (is_lazy(tensor) or has_torch_dispatch(tensor)):
            return False
        if tensor.is_nested or not (tensor.is_cpu or _is_device_usable(tensor.device)):
            return False
        try:
            if tensor.layout is torch.strided:
                return _is_backed_by_memory(tensor)
            if tensor.layout not in sparse.LAYOUTS or is_wrapped_by_transform(tensor):
                return False
            with operators_unobserved():
                return all(map(_is_backed_by_memory, sparse.parts_of(tensor).tensors))
        except RuntimeError:  # how the wrappers of torch.func refuse to show a storage
            return False


def memory_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return what is equal for two tensors of the same memory, or nothing if it is unknown."""
    with MetadataUnobserved():
        if not is_readable(tensor) or tensor.layout is not torch.strided or not tensor.numel():
            return ()
        return storage_key(tensor), int(tensor.storage_offset()), *tensor.shape


def extent_of(tensor: torch.Tensor) -> int:
    """Return how many elements of storage lie from the tensor's first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in dimensions)


def _is_device_usable(device: torch.device) -> bool:
    return accelerator.is_supported(device.type) and not accelerator.is_capturing(device)


def _is_backed_by_memory(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    extent = extent_of(tensor)
    if extent == 0:
        return not is_wrapped_by_transform(tensor)
    capacity = storage.nbytes()
    needed = (tensor.storage_offset() + extent) * tensor.itemsize
    if needed > capacity and needed > capacity * _ELEMENTS_PER_BYTE.get(tensor.dtype, 1):
        return False
    # Functional and all-zero tensors report a size but own no memory.
    return storage.data_ptr() != 0
