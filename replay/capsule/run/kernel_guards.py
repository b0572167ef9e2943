"""Checks the arguments of kernels that take them on trust, since only torch itself calls them.

Without these checks, a crafted index or a short tensor would have such a kernel write outside its
storage. The tables are by `allowed_ops.family`, and give positions among the op's arguments.
"""

import math
from typing import Any, NamedTuple

import torch

from ranktrace._replay.capsule import allowed_ops
from ranktrace._replay.capsule.arguments import nested_tensors
from ranktrace._replay.capsule.index import MalformedCapsule


class _PoolArguments(NamedTuple):
    indices: int
    dimensions: int  # how many of the input's last dimensions an index counts through


class _EmbeddingArguments(NamedTuple):
    indices: int
    row_count: int


class _BatchNormArguments(NamedTuple):
    input: int
    per_channel: slice  # the tensors that have one number for each channel


_POOL_BACKWARDS = {
    "adaptive_max_pool2d_backward": _PoolArguments(indices=2, dimensions=2),
    "adaptive_max_pool3d_backward": _PoolArguments(indices=2, dimensions=3),
    "max_pool2d_with_indices_backward": _PoolArguments(indices=7, dimensions=2),
    "max_pool3d_with_indices_backward": _PoolArguments(indices=7, dimensions=3),
}
_EMBEDDING_BACKWARDS = {
    "embedding_dense_backward": _EmbeddingArguments(indices=1, row_count=2),
    "_embedding_bag_backward": _EmbeddingArguments(indices=1, row_count=6),
}
_BATCH_NORM_FORWARD = _BatchNormArguments(input=0, per_channel=slice(1, 5))
_BATCH_NORM_BACKWARD = _BatchNormArguments(input=1, per_channel=slice(2, 7))
_BATCH_NORMS = {
    "native_batch_norm": _BATCH_NORM_FORWARD,
    "_native_batch_norm_legit": _BATCH_NORM_FORWARD,
    "_native_batch_norm_legit_no_training": _BATCH_NORM_FORWARD,
    "_batch_norm_no_update": _BATCH_NORM_FORWARD,
    "_batch_norm_with_update": _BATCH_NORM_FORWARD,
    "native_batch_norm_backward": _BATCH_NORM_BACKWARD,
    "batch_norm_backward": _BATCH_NORM_BACKWARD,
}
# How many of the first arguments are lists with a tensor of each parameter's size.
_FUSED_OPTIMIZERS = {"_fused_adam": 5, "_fused_adamw": 5, "_fused_adagrad": 3, "_fused_sgd": 3}


def check_kernel_arguments(op_name: str, args: list[Any]) -> None:
    """Raise MalformedCapsule if these arguments would take the op's kernel out of bounds."""
    try:
        is_safe = _are_in_bounds(allowed_ops.family(op_name), args)
    except (AttributeError, IndexError, TypeError):  # they are not even of the right kinds
        is_safe = False
    if not is_safe:
        raise MalformedCapsule(f"it gives {op_name} an index or a size that is out of bounds")


def _are_in_bounds(family: str, args: list[Any]) -> bool:
    if pool := _POOL_BACKWARDS.get(family):
        return _pool_is_in_bounds(args[0], args[1], args[pool.indices], pool.dimensions)
    if embedding := _EMBEDDING_BACKWARDS.get(family):
        return _are_below(args[embedding.indices], args[embedding.row_count])
    if norm := _BATCH_NORMS.get(family):
        channels = args[norm.input].shape[1]
        return all(each.numel() in (0, channels) for each in nested_tensors(args[norm.per_channel]))
    if family in _FUSED_OPTIMIZERS:
        return _lists_are_alike([each for each in args[: _FUSED_OPTIMIZERS[family]] if each])
    return True


def _pool_is_in_bounds(
    gradient: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, dimensions: int
) -> bool:
    has_same_planes = gradient.shape[:-dimensions] == values.shape[:-dimensions]
    if not has_same_planes or indices.shape != gradient.shape:
        return False
    return _are_below(indices, math.prod(values.shape[-dimensions:]))


def _lists_are_alike(lists: list[list[torch.Tensor]]) -> bool:
    sizes = set()
    for tensors in lists:
        if not all(map(_fits_storage_densely, tensors)):
            return False
        sizes.add(tuple(tensor.numel() for tensor in tensors))
    return len(sizes) <= 1


def _are_below(indices: torch.Tensor, limit: int) -> bool:
    return bool(((indices >= 0) & (indices < limit)).all())


def _fits_storage_densely(tensor: torch.Tensor) -> bool:
    """Fused optimizers walk a tensor's bytes from its first on, whatever its strides."""
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    return bool(tensor.numel() <= room)
