"""Checks for kernels that take their arguments on trust, since only torch itself calls them.

Without these, a crafted index or a short tensor would have them write outside their storages.
"""

import math
from typing import Any

import torch

from ranktrace._replay.capsule.allowed_ops import family
from ranktrace._replay.capsule.arguments import tensors_of
from ranktrace._replay.capsule.typed import Malformed

# The position of the indices, and how many of the input's last dimensions they count.
_POOLS = {
    "adaptive_max_pool2d_backward": (2, 2),
    "adaptive_max_pool3d_backward": (2, 3),
    "max_pool2d_with_indices_backward": (7, 2),
    "max_pool3d_with_indices_backward": (7, 3),
}
# The positions of the indices and of the number of rows.
_EMBEDDINGS = {"embedding_dense_backward": (1, 2), "_embedding_bag_backward": (1, 6)}
# The position of the input, and those of the tensors that have one number for each channel.
_BATCH_NORMS = {
    "native_batch_norm": (0, range(1, 5)),
    "_native_batch_norm_legit": (0, range(1, 5)),
    "_native_batch_norm_legit_no_training": (0, range(1, 5)),
    "_batch_norm_no_update": (0, range(1, 5)),
    "_batch_norm_with_update": (0, range(1, 5)),
    "native_batch_norm_backward": (1, range(2, 7)),
    "batch_norm_backward": (1, range(2, 7)),
}
# How many lists, from the first, have a tensor of each parameter's size.
_OPTIMIZERS = {"_fused_adam": 5, "_fused_adamw": 5, "_fused_adagrad": 3, "_fused_sgd": 3}


def check_arguments(name: str, args: list[Any]) -> None:
    try:
        is_sound = _is_sound(family(name), args)
    except (AttributeError, IndexError, TypeError):  # they are not even of the right kinds
        is_sound = False
    if not is_sound:
        raise Malformed(f"it gives {name} an index or a size that is out of bounds")


def _is_sound(kind: str, args: list[Any]) -> bool:
    if kind in _POOLS:
        position, dimensions = _POOLS[kind]
        indices, plane = args[position], math.prod(args[1].shape[-dimensions:])
        planes = {tensor.shape[:-dimensions] for tensor in args[:2]}
        return indices.shape == args[0].shape and len(planes) == 1 and _is_below(indices, plane)
    if kind in _EMBEDDINGS:
        indices, rows = (args[position] for position in _EMBEDDINGS[kind])
        return _is_below(indices, rows)
    if kind in _BATCH_NORMS:
        position, others = _BATCH_NORMS[kind]
        sizes = {tensor.numel() for tensor in tensors_of(args[others.start : others.stop])}
        return sizes <= {0, args[position].shape[1]}
    if kind in _OPTIMIZERS:
        lists = filter(None, args[: _OPTIMIZERS[kind]])
        return len({tuple(map(_dense_size, tensors)) for tensors in lists}) <= 1
    return True


def _is_below(indices: torch.Tensor, limit: int) -> bool:
    return bool(((indices >= 0) & (indices < limit)).all())


def _dense_size(tensor: torch.Tensor) -> int:
    """These kernels walk a tensor's bytes from its first on, whatever its strides."""
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    if tensor.numel() > room:
        raise IndexError
    return tensor.numel()
