"""Follows `fully_shard`: the line at which it makes replicas, and its reductions in flight.

It copies nothing between those replicas. Where the shards lie is the business of `dtensor.py`.
"""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.format.event_details import ShardDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.distributed import (
    FSDP2_END_BACKWARD,
    fsdp2_is_last_backward,
    fsdp2_reduces_gradients,
    fsdp2_state_class,
    hybrid_mesh_class,
)

MODULE = "torch.distributed.fsdp"


def install(recorder: Recorder, _module: ModuleType) -> None:
    """Observe the making of a mesh that both shards and replicates, and the end of backward."""
    if mesh_class := hybrid_mesh_class():
        intercept(recorder, mesh_class, "__init__", functools.partial(_describe_mesh, recorder))
    if state_class := fsdp2_state_class():
        reductions = _PendingReductions()
        intercept(recorder, state_class, FSDP2_END_BACKWARD, reductions.end_backward, commit=False)
        recorder.hooks.is_being_written.append(reductions.write_gradients)


class _PendingReductions:
    """After `set_is_last_backward(False)`, FSDP2's streams write gradients past backward's end."""

    def __init__(self) -> None:
        self._roots: IdentityMap[object, bool] = IdentityMap()  # that have not waited for them

    def end_backward(self, root: Any, /) -> Observation:
        yield
        if fsdp2_is_last_backward(root):
            self._roots.discard(root)
        elif fsdp2_reduces_gradients(root):
            self._roots[root] = True

    def write_gradients(self, role: Role, tensors: TensorList) -> list[bool]:
        if self._roots and role in (Role.CARRIED_GRADIENT, Role.GRADIENT):
            return [True] * len(tensors)
        return []


def _describe_mesh(recorder: Recorder, mesh: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    if recorder.is_first_time(Kind.SHARD):
        details = ShardDetails(mesh=[mesh.replicate_mesh_size, mesh.shard_mesh_size])
        recorder.event_when_open(Kind.SHARD, "", details)
