"""DTensor, and so FSDP2 and tensor parallelism: where each shard lies, and who else holds it."""

import functools
from types import ModuleType
from typing import Any

import torch

from ..fingerprint.placement import Block
from ..runtime.recorder import Recorder
from ..runtime.samples import Piece, piece_finders, replica_set
from ..torch_private import dtensor_local, dtensor_spec

MODULE = "torch.distributed.tensor"


def install(_recorder: Recorder, module: ModuleType) -> None:
    @functools.lru_cache(4096)
    def locate(spec: Any) -> tuple[Block | None, str]:
        return _block(spec, module.Shard), _replicas(spec)

    def find_piece(tensor: torch.Tensor) -> Piece | None:
        if not isinstance(tensor, module.DTensor):
            return None
        return Piece(dtensor_local(tensor), *locate(dtensor_spec(tensor)))

    piece_finders.append(find_piece)


def _block(spec: Any, shard_class: Any) -> Block | None:
    """None where the piece is the whole, or no box of it: a strided shard or a partial sum."""
    coordinate = spec.mesh.get_coordinate()
    sizes, offsets = list(spec.shape), [0] * len(spec.shape)
    for mesh_dim, placement in enumerate(spec.placements):
        if placement.is_replicate():
            continue
        if type(placement) is not shard_class or coordinate is None:
            return None
        dim = placement.dim
        chunk = -(-sizes[dim] // spec.mesh.size(mesh_dim))  # as torch.chunk divides
        start = min(chunk * coordinate[mesh_dim], sizes[dim])
        sizes[dim], offsets[dim] = min(chunk, sizes[dim] - start), offsets[dim] + start
    return None if sizes == list(spec.shape) else Block(tuple(spec.shape), tuple(offsets))


def _replicas(spec: Any) -> str:
    if (coordinate := spec.mesh.get_coordinate()) is None:
        return ""
    along = zip(spec.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in along)
    return replica_set(spec.mesh.mesh[index].flatten().tolist())
