"""Private parts of `torch.distributed`: process groups, DDP, DTensor, FSDP and pipelines."""

import datetime
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ranktrace._tracer.torch_private.modules import WRAPPED_MODULE_ATTRIBUTES

_C: Any = torch._C
_C10D: Any = getattr(torch.distributed, "distributed_c10d", None)

# The function of `torch.distributed.checkpoint.state_dict` that steps a fresh optimizer.
BUILD_OPTIMIZER_STATE = "_init_optim_state"
# The function of `torch.distributed.checkpoint.state_dict_saver` that every save goes through.
SAVE_DISTRIBUTED_STATE = "_save_state_dict"
# The method by which a pipeline stage learns its shapes. Its name depends on torch's version.
PIPELINE_SHAPE_INFERENCE = ("_shape_inference", "_forward_metadata_inference")
# The function of `torch.distributed` by which DDP and FSDP broadcast a module's tensors.
BROADCAST_COALESCED = "_broadcast_coalesced"
# The methods of a process group between which NCCL holds calls back, to launch them as one.
START_COALESCING, END_COALESCING = "_start_coalescing", "_end_coalescing"
# The methods of NCCL's backend between which it only estimates how long calls would take.
START_ESTIMATING, END_ESTIMATING = "_start_time_estimate", "_end_time_estimate"
# The method of FSDP2's root state that runs as a backward pass ends.
FSDP2_END_BACKWARD = "_root_post_backward_final_callback"


def has_process_group() -> bool:
    """Return whether the default process group exists.

    `is_initialized` takes five calls to say the same, and this is asked at every event.
    """
    return _C10D is not None and _C10D._world.default_pg is not None


def group_ranks(group: Any) -> list[int]:
    """Return a group's global ranks in its order; none if `torch.distributed` did not make it."""
    return list(torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))


def set_timeout_of_all_groups(timeout: datetime.timedelta) -> None:
    """Change how long the coming collectives of every existing process group may take."""
    if not has_process_group():
        return
    for group in list(_C10D._world.pg_map):
        if group.name() != "fake":  # it never waits, and torch would warn
            _C10D._set_pg_timeout(timeout, group)


def reduction_options_classes() -> list[Any]:
    """Return the classes in whose `reduceOp` a process group is given its reduction."""
    c10d = _C._distributed_c10d
    return [
        c10d.AllreduceOptions,
        c10d.AllreduceCoalescedOptions,
        c10d.ReduceOptions,
        c10d.ReduceScatterOptions,
    ]


def premul_factor(operation: Any) -> float | None:
    """Return the factor of a `premul_sum` by a number, and None for any other reduction."""
    if type(operation) is not _C._distributed_c10d.ReduceOp:
        return None
    _, factor = operation.__getstate__()
    return factor if isinstance(factor, float) else None


def fake_process_groups(rendezvous: Callable[..., Any], on_joining: Callable[[int], None]) -> None:
    """Make all later process groups talk to nobody, for the replay of one rank alone.

    They still report the backend that was asked for. `on_joining` is called with this process's
    rank when the default group is made.
    """
    c10d: Any = torch.distributed.distributed_c10d
    make_group = c10d._new_process_group_helper

    def make_fake_group(
        size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        if not ranks:
            on_joining(rank)
        kwargs |= {"backend_options": None, "device_id": None}
        group, store = make_group(size, rank, ranks, c10d.Backend.FAKE, *args, **kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    c10d._new_process_group_helper = make_fake_group
    c10d.rendezvous = vars(torch.distributed)["rendezvous"] = rendezvous


def completed_work(results: list[torch.Tensor]) -> Any:
    """Return a finished `Work` with these results, boxed as a c10d operator returns it."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def ddp_comm_hook(ddp: Module) -> Callable[..., Any] | None:
    """Return the communication hook that is registered with a DDP wrapper, if any."""
    hooks_and_states = vars(ddp).get("_comm_hooks")
    return hooks_and_states[0][0] if hooks_and_states else None


def dtensor_local(tensor: Any) -> torch.Tensor | None:
    """Return a DTensor's local shard, or None while a collective may be writing it.

    `to_local()` would add an autograd node.
    """
    local: torch.Tensor = tensor._local_tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        return vars(local)["elem"] if vars(local).get("completed") else None
    return local


def dtensor_spec(tensor: Any) -> Any:
    """Return a hashable object that is equal for DTensors of equal mesh, placements and shape."""
    return tensor._spec


class FlatPart(NamedTuple):
    """Where one of the user's parameters lies inside a flat parameter of FSDP."""

    name: str
    shape: torch.Size
    whole_offset: int  # in the gathered flat parameter
    offset: int  # in this rank's shard of the flat parameter
    length: int  # how many of its elements that shard holds
    start: int  # the index of the first of those in the user's parameter


class FlatLayout(NamedTuple):
    """The contents of one flat parameter of FSDP."""

    attribute: str  # in which the module holds the flat parameter
    shard_size: int
    parts: list[FlatPart]
    originals: list[torch.Tensor]  # the user's parameters, with `use_orig_params`


def fsdp_handle(wrapper: Any) -> Any:
    """Return the handle of an FSDP wrapper's flat parameter, or None if it has none."""
    return wrapper._handle


def fsdp_layout(handle: Any) -> FlatLayout:
    """Return the layout of the flat parameter that a handle manages."""
    flat = handle.flat_param
    offsets = []
    total = 0
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            offsets.append(total)
        total += size

    parts = []
    for path, shape, whole_offset, shard in zip(
        flat._fqns, flat._shapes, offsets, flat._shard_param_infos, strict=True
    ):
        name = ".".join(word for word in path.split(".") if word not in WRAPPED_MODULE_ATTRIBUTES)
        offset = length = start = 0
        if shard.in_shard:
            offset = shard.offset_in_shard
            length = shard.numel_in_shard
            start = shard.intra_param_start_idx
        parts.append(FlatPart(name, shape, whole_offset, offset, length, start))
    return FlatLayout("_flat_param", flat._sharded_size.numel(), parts, flat._params or [])


def fsdp_replica_ranks(wrapper: Any) -> list[int]:
    """Return the ranks that hold the same shard: all under NO_SHARD, some under hybrid sharding."""
    if not wrapper._handle.uses_sharded_strategy and wrapper.world_size > 1:
        return group_ranks(wrapper.process_group)
    return group_ranks(getattr(wrapper, "_inter_node_pg", None))


def hybrid_mesh_class() -> type | None:
    """Return the class by which `fully_shard` describes a mesh that shards and replicates."""
    common = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_common")
    return getattr(common, "HSDPMeshInfo", None)


def fsdp2_state_class() -> type | None:
    """Return the class of the state that `fully_shard` gives each module."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    return getattr(module, "FSDPState", None)


def fsdp2_is_last_backward(root_state: Any) -> bool:
    """Return whether FSDP2 waits for its reductions as a backward pass ends."""
    return bool(root_state._state_ctx.is_last_backward)


def fsdp2_reduces_gradients(root_state: Any) -> bool:
    """Return whether any module under this root reduces its gradients in a backward pass."""
    for state in root_state._state_ctx.all_states:
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:  # torch 2.11 has at most one
            groups = [state._fsdp_param_group]
        if any(group is not None and group.reduce_grads for group in groups):
            return True
    return False
