"""Follows Megatron-Core's DistributedDataParallel: its groups, its gradients and its gathers.

It keeps weights and gradients in flat buffers, which collectives may write while training goes on.
No tensor is read in such a buffer until Megatron has waited for that collective.
"""

import functools
import sys
import weakref
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.fingerprint.placement import Block
from ranktrace._tracer.format.event_details import ParallelGroupsDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import Replication
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.models.main_gradients import main_gradients
from ranktrace._tracer.runtime.models.module_cache import ParameterLayout
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import Scattered, replica_set
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.distributed import group_ranks
from ranktrace._tracer.torch_private.modules import own_parameters

MODULE = "megatron.core.distributed.distributed_data_parallel"
_BUFFERS_MODULE = "megatron.core.distributed.param_and_grad_buffer"
_WRAPPERS_MODULE = "megatron.core.transformer.module"

# A layer with one of these splits its weight. It marks the weight so only if it initialises it.
_SPLIT_SIZES = (
    "input_size_per_partition",
    "output_size_per_partition",
    "num_embeddings_per_partition",
)

# By group of buckets, if it is reduced while backward goes on: its parameters in the model's order.
_overlapped_parameters: IdentityMap[Any, TensorList] = IdentityMap()


def bucket_group_class() -> Any:
    """Return the class whose instances reduce and gather some buckets together."""
    return sys.modules[_BUFFERS_MODULE]._ParamAndGradBucketGroup


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the wrapper's construction, its `forward`, and the life of its gradients."""
    ddp_class = module.DistributedDataParallel
    main_gradients.are_possible = True
    # Megatron is often run from a checkout, where its classes would pass for the user's own.
    recorder.catalog.wrapper_classes += [ddp_class, sys.modules[_WRAPPERS_MODULE].Float16Module]
    probes = {
        "__init__": _construct,
        "forward": _forward,
        "zero_grad_buffer": _clear_gradients,
        "finish_grad_sync": _finish_reductions,
    }
    for name, probe in probes.items():
        intercept(recorder, ddp_class, name, functools.partial(probe, recorder))
    start_reduction = functools.partial(_start_reduction, recorder)
    intercept(recorder, bucket_group_class(), "start_grad_sync", start_reduction, commit=False)


def adopt(recorder: Recorder, instance: object) -> None:
    """Record a wrapper from before recording began."""
    ddp_class = getattr(sys.modules.get(MODULE), "DistributedDataParallel", None)
    if ddp_class and issubclass(type(instance), ddp_class):
        _record_wrap(recorder, instance)


# Who holds what


def _construct(recorder: Recorder, ddp: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    _record_wrap(recorder, ddp)
    main_gradients.cleared.update(map(id, ddp.params_with_grad))


def _record_wrap(recorder: Recorder, ddp: Any) -> None:
    catalog = recorder.catalog
    layouts_by_id = {}
    for layer in ddp.module.modules():
        for name, parameter in own_parameters(layer):
            if parameter is not None and id(parameter) not in layouts_by_id:
                layouts_by_id[id(parameter)] = _layout(ddp, layer, name, parameter)
    data_ranks = sorted(group_ranks(ddp.dp_cp_group))
    replication = Replication(replica_set(data_ranks), layouts=layouts_by_id)
    model, _ = catalog.place_wrapped(ddp.module, replication)
    if ddp.ddp_config.overlap_param_gather:
        model.awaits_gather = functools.partial(_awaits_gather, weakref.ref(ddp))
    if ddp.ddp_config.overlap_grad_reduce:
        parameters = catalog.all_parameters()
        for group in _bucket_groups(ddp):
            in_group = [tensor in group.params for tensor in parameters.tensors]
            _overlapped_parameters[group] = parameters.where(in_group)
    declare_model(recorder, model)
    pipeline_group = ddp.pp_group[0] if isinstance(ddp.pp_group, list) else ddp.pp_group
    details: ParallelGroupsDetails = {
        "data": data_ranks,
        "tensor": sorted(group_ranks(ddp.tp_group)),
        "pipeline": sorted(group_ranks(pipeline_group)),
        "expert": sorted(group_ranks(ddp.ep_group)),
    }
    recorder.event(Kind.PARALLEL_GROUPS, model.label, details)


def _layout(ddp: Any, layer: Any, name: str, parameter: Any) -> ParameterLayout:
    """Return which ranks hold the same values of a parameter, and where those lie in the whole."""
    marks = vars(parameter)
    if not marks.get("allreduce", True):  # other ranks have other experts under the same name
        return ParameterLayout(replica_set(group_ranks(ddp.expt_dp_group)), None)
    data_ranks = group_ranks(ddp.dp_cp_group)
    tensor_group = vars(layer).get("tp_group") or ddp.tp_group
    if marks.get("tensor_model_parallel"):
        return ParameterLayout(replica_set(data_ranks), _placement(parameter, tensor_group))
    is_unmarked_shard = name == "weight" and any(size in vars(layer) for size in _SPLIT_SIZES)
    if is_unmarked_shard or marks.get("is_gtp_weight_remat"):
        return ParameterLayout(replica_set(data_ranks), None)

    # Ranks lie on a grid, so each tensor-parallel peer's data-parallel group is ours, shifted.
    own_rank = torch.distributed.get_rank()
    holders: set[int] = set()
    for peer in group_ranks(tensor_group):
        holders.update(rank + peer - own_rank for rank in data_ranks)
    return ParameterLayout(replica_set(holders), None)


def _placement(parameter: Any, tensor_group: Any) -> Block | Scattered | None:
    """Return where a tensor-parallel shard lies in the whole parameter."""
    if tensor_group.size() == 1:
        return None
    dim = parameter.partition_dim
    whole_shape = list(parameter.shape)
    whole_shape[dim] *= tensor_group.size()
    if parameter.partition_stride != 1:  # a gated layer's shard has a part of each half
        return Scattered(tuple(whole_shape))
    offsets = [0] * parameter.dim()
    offsets[dim] = tensor_group.rank() * parameter.shape[dim]
    return Block(tuple(whole_shape), tuple(offsets))


# Weights under `overlap_param_gather`


def _bucket_groups(ddp: Any) -> list[Any]:
    return [*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups]


def _awaits_gather(wrapper: weakref.ref[Any]) -> bool:
    """After an update, the other ranks' shards arrive only as the next forward pass needs them."""
    ddp = wrapper()
    if ddp is None:
        return False
    for group in _bucket_groups(ddp):
        if not group.param_gather_dispatched or group.param_gather_handle is not None:
            return True
    return False


def _forward(recorder: Recorder, ddp: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    """Read the weights after the forward pass, if they had not arrived before it."""
    model, _ = recorder.catalog.known_place(recorder.catalog.unwrap(ddp))
    forwards = recorder.enclosing(Kind.FORWARD)
    if model is None or not model.has_unread_weights or not forwards:
        return
    yield
    model.has_unread_weights = False
    in_flight: set[int] = set()  # of layers that this pass did not call
    for group in _bucket_groups(ddp):
        if group.param_gather_handle is not None:
            in_flight.update(map(id, group.params))
    parameters = recorder.catalog.parameters(model)
    if in_flight:
        parameters = parameters.where([id(each) not in in_flight for each in parameters.tensors])
    forwards[0].read(Role.WEIGHT, parameters)


# Gradients


def _clear_gradients(recorder: Recorder, ddp: Any, /) -> Observation:
    """Only this call clears `main_grad`. The optimizer's `zero_grad` leaves it as it is."""
    with recorder.span(Kind.ZERO_GRAD, recorder.labels.of(ddp)):
        yield
        main_gradients.end_reductions()
        main_gradients.cleared.update(map(id, ddp.params_with_grad))


def _start_reduction(recorder: Recorder, group: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    """Under `overlap_grad_reduce` this runs inside backward, and is the last chance to read."""
    parameters = _overlapped_parameters.get(group)
    if parameters is None:
        return
    if not recorder.pauses:
        _, rows = take_fingerprints(gradients_of(parameters))
        # Backward fills the buckets from the last layer to the first.
        main_gradients.before_reduction = rows + main_gradients.before_reduction
    main_gradients.being_reduced.update(map(id, parameters.tensors))
    try:
        yield
    except GeneratorExit:  # Megatron's check for NaN has raised, so backward will not end
        if recorder.backward is not None:
            rows = main_gradients.before_reduction
            recorder.add_fingerprints(recorder.backward.seq, Role.GRADIENT, rows)
        raise


def _finish_reductions(
    _recorder: Recorder, ddp: Any, /, *_args: Any, **_kwargs: Any
) -> Observation:
    yield
    main_gradients.being_reduced.difference_update(map(id, ddp.params_with_grad))
    if not main_gradients.being_reduced:  # other chunks of the model have wrappers of their own
        main_gradients.end_reductions()
