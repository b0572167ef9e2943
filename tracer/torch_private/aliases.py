"""A private torch API that makes a tensor on memory which belongs to someone else."""

from typing import Any

import torch

from ranktrace._tracer.torch_private.tensors import operators_unobserved

_C: Any = torch._C


def alias_without_ownership(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor on the same memory that does not keep it allocated.

    The caller must know by other means that the memory is still there when the alias is read.
    """
    with operators_unobserved():
        owned = tensor.untyped_storage()
        storage = _C._construct_storage_from_data_pointer(
            owned.data_ptr(), tensor.device, owned.nbytes()
        )
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
