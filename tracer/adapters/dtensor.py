"""DTensor, and so FSDP2 and tensor parallelism: where each shard lies, and who else holds it."""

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
from ranktrace._tracer.torch_private.tensors import (
    dtensor_local,
    dtensor_spec,
    operators_unobserved,
)

MODULE = "torch.distributed.tensor"


def install(_recorder: Recorder, module: ModuleType) -> None:
    def find_piece(named: NamedTensor) -> list[NamedTensor] | None:
        if not isinstance(named.tensor, module.DTensor):
            return None
        placement, replicas = _locate(dtensor_spec(named.tensor))
        if (local := dtensor_local(named.tensor)) is None:
            return []
        return [
            named._replace(tensor=local, placement=placement, replicas=named.replicas or replicas)
        ]

    subclass_finders.append(find_piece)


@functools.lru_cache(4096)
def _locate(spec: Any) -> tuple[Block | Scattered | None, str]:
    if (coordinate := spec.mesh.get_coordinate()) is None:
        return Scattered(tuple(spec.shape)), ""
    along = zip(spec.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in along)
    with operators_unobserved():
        return _block(spec, coordinate), replica_set(spec.mesh.mesh[index].flatten().tolist())


def _block(spec: Any, coordinate: list[int]) -> Block | Scattered | None:
    whole = tuple(spec.shape)
    sizes, offsets = list(whole), [0] * len(whole)
    splits = [1] * len(whole)
    cutting = [(at, each) for at, each in enumerate(spec.placements) if not each.is_replicate()]
    # A strided shard, which FSDP makes of a tensor-parallel weight, cuts what the later ones leave.
    for mesh_dim, placement in sorted(cutting, key=lambda pair: _split_factor(pair[1]) or 0):
        dim = getattr(placement, "dim", None)
        if dim is None or _split_factor(placement) not in (None, splits[dim]):
            return Scattered(whole)
        ways = spec.mesh.size(mesh_dim)
        chunk = -(-sizes[dim] // ways)  # as torch.chunk divides
        start = min(chunk * coordinate[mesh_dim], sizes[dim])
        sizes[dim], offsets[dim] = min(chunk, sizes[dim] - start), offsets[dim] + start
        splits[dim] *= ways
    return None if tuple(sizes) == whole else Block(whole, tuple(offsets))


def _split_factor(placement: Any) -> int | None:
    return getattr(placement, "split_factor", None)
