"""Fingerprints of sparse tensors, from their stored elements alone."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ranktrace._tracer.fingerprint import host, reference
from ranktrace._tracer.fingerprint.dtypes import dtype_name, materialised
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.walk import row_major_strides
from ranktrace._tracer.torch_private.tensors import coo_parts

_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)
LAYOUTS = frozenset({torch.sparse_coo, *_ROW_COMPRESSED, *_COLUMN_COMPRESSED})


@dataclass(frozen=True)
class SparseParts:
    """A sparse tensor taken apart into dense ones: its indices, then its values."""

    layout: torch.layout
    shape: tuple[int, ...]
    tensors: tuple[torch.Tensor, ...]


def parts_of(tensor: torch.Tensor) -> SparseParts:
    tensors: tuple[torch.Tensor, ...]
    if tensor.layout in _ROW_COMPRESSED:
        tensors = (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    elif tensor.layout in _COLUMN_COMPRESSED:
        tensors = (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    else:
        tensors = coo_parts(tensor)
    return SparseParts(tensor.layout, tuple(tensor.shape), tensors)


def fingerprint(tensor: torch.Tensor, placement: Placement | None) -> np.void:
    """The fingerprint of a sparse CPU tensor of any layout."""
    shape = tuple(tensor.shape)
    coalesced = tensor.detach().to_sparse_coo().coalesce()
    coordinates, values = coalesced.indices(), materialised(coalesced.values())
    # Each entry holds one element, or a slab of them if the last dimensions are dense.
    slab = math.prod(values.shape[1:])
    starts = np.zeros(len(values), dtype=np.int64)
    for coordinate, stride in zip(coordinates, row_major_strides(shape), strict=False):
        starts += host.raw_view(coordinate).view(np.int64) * stride
    order = np.argsort(starts, kind="stable")  # converted layouts may be in another order
    positions = (starts[order, None] + np.arange(slab)).reshape(-1)
    elements = host.raw_view(values).reshape(len(values), slab)[order].reshape(-1)
    return reference.fingerprint_sparse(
        shape, positions, elements, placement, dtype_name(tensor.dtype)
    )


def assemble(parts: SparseParts) -> torch.Tensor:
    """The inverse of `parts_of`, for parts on the CPU."""
    if parts.layout is torch.sparse_coo:
        indices, values = parts.tensors
        return torch.sparse_coo_tensor(indices, values, parts.shape, check_invariants=False)
    compressed, plain, values = parts.tensors
    return torch.sparse_compressed_tensor(
        compressed, plain, values, parts.shape, layout=parts.layout, check_invariants=False
    )
