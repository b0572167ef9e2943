"""Locates the local shard of a DTensor in its whole, and finds the ranks that hold the same shard.

This covers FSDP2 and tensor parallelism, which are built on DTensor.
"""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.fingerprint.placement import Block
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import (
    NamedTensor,
    Scattered,
    replica_set,
    subclass_finders,
)
from ranktrace._tracer.torch_private.distributed import dtensor_local, dtensor_spec
from ranktrace._tracer.torch_private.tensors import operators_unobserved

MODULE = "torch.distributed.tensor"


def install(_recorder: Recorder, module: ModuleType) -> None:
    """Register the finder of DTensors' local pieces."""

    def find_piece(named: NamedTensor) -> list[NamedTensor] | None:
        if not isinstance(named.tensor, module.DTensor):
            return None
        placement, replicas = _locate(dtensor_spec(named.tensor))
        local = dtensor_local(named.tensor)
        if local is None:
            return []
        replicas = named.replicas or replicas
        return [named._replace(tensor=local, placement=placement, replicas=replicas)]

    subclass_finders.append(find_piece)


@functools.lru_cache(4096)
def _locate(spec: Any) -> tuple[Block | Scattered | None, str]:
    """Return the placement of this rank's shard, and the set of ranks that replicate it."""
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:  # this rank is not in the mesh
        return Scattered(tuple(spec.shape)), ""
    mesh_index = []
    for placement, position in zip(spec.placements, coordinate, strict=True):
        mesh_index.append(slice(None) if placement.is_replicate() else position)
    with operators_unobserved():
        replicas = spec.mesh.mesh[tuple(mesh_index)].flatten().tolist()
        return _block(spec, coordinate), replica_set(replicas)


def _block(spec: Any, coordinate: list[int]) -> Block | Scattered | None:
    """Apply each sharding of the mesh in turn. Return None if the whole tensor is left."""
    whole = tuple(spec.shape)
    sizes = list(whole)
    offsets = [0] * len(whole)
    splits = [1] * len(whole)  # into how many parts each dimension has been cut so far
    placements = spec.placements
    mesh_dims = [index for index, each in enumerate(placements) if not each.is_replicate()]
    # A strided shard, which FSDP makes of a tensor-parallel weight, cuts what the later ones leave.
    mesh_dims.sort(key=lambda index: _split_factor(placements[index]) or 0)
    for mesh_dim in mesh_dims:
        placement = placements[mesh_dim]
        dim = getattr(placement, "dim", None)  # a partial sum has none
        if dim is None or _split_factor(placement) not in (None, splits[dim]):
            return Scattered(whole)
        parts = spec.mesh.size(mesh_dim)
        chunk = (sizes[dim] + parts - 1) // parts  # as torch.chunk divides
        start = min(chunk * coordinate[mesh_dim], sizes[dim])
        sizes[dim] = min(chunk, sizes[dim] - start)
        offsets[dim] += start
        splits[dim] *= parts
    return None if tuple(sizes) == whole else Block(whole, tuple(offsets))


def _split_factor(placement: Any) -> int | None:
    return getattr(placement, "split_factor", None)
