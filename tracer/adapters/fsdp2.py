"""Records the line at which `fully_shard` makes replicas, between which it copies nothing.

Where the shards lie is the business of `dtensor.py`.
"""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.format.event_details import ShardDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import hybrid_mesh_class

MODULE = "torch.distributed.fsdp"


def install(recorder: Recorder, _module: ModuleType) -> None:
    """Observe how `fully_shard` describes a mesh that both shards and replicates."""
    if mesh_class := hybrid_mesh_class():
        intercept(recorder, mesh_class, "__init__", functools.partial(_describe_mesh, recorder))


def _describe_mesh(recorder: Recorder, mesh: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    if recorder.is_first_time(Kind.SHARD):
        details = ShardDetails(mesh=[mesh.replicate_mesh_size, mesh.shard_mesh_size])
        recorder.event_when_open(Kind.SHARD, "", details)
