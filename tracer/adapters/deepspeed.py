"""Records the DeepSpeed engine's update, and locates the slices into which ZeRO cuts parameters.

The torch optimizer inside sees only flat partitions, and the new weights reach the model after
its `step` returns. So the engine's own step counts as the update.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint.placement import FlatSlice
from ranktrace._tracer.format.event_details import ClipDetails, FrameworkBackwardDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import Replication
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import UpdateTarget, json_value, observe_update
from ranktrace._tracer.runtime.tensors.named import (
    NamedTensor,
    piece_finders,
    replica_set,
    tensors_in,
)
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.distributed import group_ranks
from ranktrace._tracer.torch_private.tensors import operators_unobserved

MODULE = "deepspeed.runtime.engine"

# The ZeRO optimizers that copy or reduce gradients on a stream of their own.
_overlapping: IdentityMap[Any, bool] = IdentityMap()


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the engine's construction, `backward` and update."""
    engine = module.DeepSpeedEngine
    recorder.catalog.wrapper_classes.append(engine)
    piece_finders.append(_find_piece)
    recorder.hooks.is_being_written.append(_writes_gradients)
    intercept(recorder, engine, "__init__", functools.partial(_construct, recorder))
    intercept(recorder, engine, "backward", functools.partial(_backward, recorder))
    intercept(recorder, engine, "_take_model_step", functools.partial(_update, recorder))


def _construct(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    replication = None
    if engine.zero_optimization_stage() < 3:  # stage 3 shards the parameters themselves
        parameters = engine.module.named_parameters()
        experts = frozenset(name for name, p in parameters if not getattr(p, "allreduce", True))
        replication = Replication(replica_set(group_ranks(engine.data_parallel_group)), experts)
    model, _ = recorder.catalog.place_wrapped(engine.module, replication)
    declare_model(recorder, model)
    _note_overlap(engine)


def _note_overlap(engine: Any) -> None:
    """Without `overlap_comm`, stage 3 uses the default stream, which need not be the program's."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3 or getattr(zero, "overlap_comm", False):
        _overlapping[zero] = True


def _writes_gradients(role: Role, tensors: TensorList) -> list[bool]:
    if role is Role.GRADIENT and _has_unsent_bucket():
        return [True] * len(tensors)
    return []


def _has_unsent_bucket() -> bool:
    """Return whether ZeRO's stream may be writing `.grad`.

    It waits for that stream only after the last bucket, which it sends once `backward()` is over.
    """
    for zero, _ in _overlapping.items():
        buckets = getattr(zero, "ipg_buckets", {})
        if any(bucket.params for bucket in buckets.values()):
            return True
        if getattr(zero, "params_in_ipg_bucket", None):  # older versions have a single bucket
            return True
    return False


def _backward(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    _note_overlap(engine)  # in case it was made before the recording began
    details: FrameworkBackwardDetails = {"keeps_gradients": True}
    scale = _loss_scale(engine.optimizer)
    if isinstance(scale, int | float) and scale != 1:
        details["loss_scale"] = scale
    with recorder.span(Kind.FRAMEWORK_BACKWARD, "engine.backward", details):
        yield


def _loss_scale(optimizer: Any) -> Any:
    """Return the factor that `ZeROOptimizer.scale_if_loss` applies, unless it is a GradScaler's."""
    if getattr(optimizer, "custom_loss_scaler", False):
        return optimizer.external_loss_scale
    return getattr(getattr(optimizer, "loss_scaler", None), "loss_scale", None)


def _update(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    model, _ = recorder.catalog.place(engine)
    parameters = recorder.catalog.parameters(model) if model else TensorList.of(())
    target = UpdateTarget(lambda: parameters)
    if engine.zero_optimization_stage() in (1, 2, 3):
        target.find_gradients = functools.partial(_gradient_slices, engine, parameters)

    def was_skipped() -> bool:
        _record_global_norm(recorder, engine)  # here, so that it lies inside the step's span
        return not engine.was_step_applied()

    label = recorder.labels.of(engine)
    yield from observe_update(
        recorder, label, engine.optimizer, is_wrapper=True, target=target, was_skipped=was_skipped
    )


def _record_global_norm(recorder: Recorder, engine: Any) -> None:
    """DeepSpeed's optimizers measure the norm over all ranks, unscaled and before they clip."""
    norm = engine.get_global_grad_norm()
    if norm is None:
        return
    details: ClipDetails = {"limit": json_value(engine.gradient_clipping()) or None}
    if isinstance(norm, float):
        details["norm"] = norm
    event = recorder.event(Kind.FRAMEWORK_CLIP, "engine.step", details)
    recorder.read(event, Role.GRADIENT_NORM, tensors_in(norm))


class _ZeroSlice(NamedTuple):
    """Where this rank's slice of a parameter lies: in a flat partition, and in the parameter."""

    flat: torch.Tensor
    offset: int
    length: int
    placement: FlatSlice


def _gradient_slices(engine: Any, parameters: TensorList, optimizer: Any) -> Iterator[NamedTensor]:
    """Yield the part of each gradient that lies in the flat partitions of `optimizer`."""
    locate = _slice_in_stage_3 if engine.zero_optimization_stage() == 3 else _slice_in_stages_1_2
    flat_ids: set[int] = set()
    for group in optimizer.param_groups:
        flat_ids.update(map(id, group["params"]))
    for named in parameters:
        found = locate(engine.optimizer, named.tensor)
        if found and id(found.flat) in flat_ids and found.flat.grad is not None:
            with operators_unobserved():
                local = found.flat.grad.detach()[found.offset : found.offset + found.length]
            yield NamedTensor(named.name, local, named.owner, placement=found.placement)


def _slice_in_stages_1_2(zero: Any, parameter: Any) -> _ZeroSlice | None:
    """ZeRO 1 and 2 lay a group's parameters end to end, and give each rank a stretch."""
    mapping = getattr(parameter, "_hp_mapping", None)
    if mapping is None:
        return None
    in_flat = mapping.hp_fragment_address
    placement = FlatSlice(tuple(parameter.shape), mapping.lp_fragment_address.start)
    flat = zero.single_partition_of_fp32_groups[mapping.param_group_index]
    return _ZeroSlice(flat, in_flat.start, in_flat.numel, placement)


def _slice_in_stage_3(zero: Any, parameter: Any) -> _ZeroSlice | None:
    """ZeRO 3 gives each rank a slice of every parameter."""
    position = zero.grad_position.get(zero.get_param_id(parameter))
    if position is None:
        return None
    group, offset = position[:2]
    placement, length = _partition(parameter)
    return _ZeroSlice(zero.fp32_partitioned_groups_flat[group], offset, length, placement)


def _find_piece(named: NamedTensor) -> list[NamedTensor] | None:
    """Return this rank's partition of a ZeRO 3 parameter, or None for any other tensor."""
    partition: torch.Tensor | None = vars(named.tensor).get("ds_tensor")
    if partition is None:
        return None
    placement, length = _partition(named.tensor)
    if length < partition.numel():
        with operators_unobserved():
            partition = partition.detach()[:length]
    return [named._replace(tensor=partition, placement=placement)]


def _partition(parameter: Any) -> tuple[FlatSlice, int]:
    """Return a partition's place, and its length without padding, which may be uninitialised."""
    padded_length = parameter.ds_tensor.ds_numel
    total = parameter.ds_numel
    # The group is asked directly: torch.distributed has forgotten it when the process exits.
    start = min(parameter.ds_process_group.rank() * padded_length, total)
    return FlatSlice(tuple(parameter.ds_shape), start), min(padded_length, total - start)
