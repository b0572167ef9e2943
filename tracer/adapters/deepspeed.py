"""DeepSpeed: the engine's update, and the slices into which ZeRO-3 cuts each parameter.

The torch optimizer inside sees only flat partitions, and the new weights reach the model after
its `step` returns. So the engine's own step is the update.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint.placement import FlatSlice
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.models.catalog import Replication
from ranktrace._tracer.runtime.models.weights import declare_model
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
from ranktrace._tracer.torch_private.tensors import group_ranks, operators_unobserved

MODULE = "deepspeed.runtime.engine"


def install(recorder: Recorder, module: ModuleType) -> None:
    engine = module.DeepSpeedEngine
    recorder.catalog.wrapper_classes.append(engine)
    piece_finders.append(_find_piece)
    intercept(recorder, engine, "__init__", functools.partial(_wrap, recorder))
    intercept(recorder, engine, "backward", functools.partial(_backward, recorder))
    intercept(recorder, engine, "_take_model_step", functools.partial(_update, recorder))


def _wrap(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    replication = None
    if engine.zero_optimization_stage() < 3:
        named = engine.module.named_parameters()
        experts = frozenset(
            name for name, tensor in named if not getattr(tensor, "allreduce", True)
        )
        replication = Replication(replica_set(group_ranks(engine.data_parallel_group)), experts)
    declare_model(recorder, recorder.catalog.place_wrapped(engine.module, replication)[0])


def _backward(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    details: dict[str, Any] = {"keeps_gradients": True}
    scale = _loss_scale(engine.optimizer)
    if isinstance(scale, int | float) and scale != 1:
        details["loss_scale"] = scale
    with recorder.span(Kind.FRAMEWORK_BACKWARD, "engine.backward", details):
        yield


def _loss_scale(optimizer: Any) -> Any:
    """The factor in `ZeROOptimizer.scale_if_loss`, unless that is a GradScaler's."""
    if getattr(optimizer, "custom_loss_scaler", False):
        return optimizer.external_loss_scale
    return getattr(getattr(optimizer, "loss_scaler", None), "loss_scale", None)


def _note_global_norm(recorder: Recorder, engine: Any) -> None:
    """Its own optimizers measure the norm over all ranks, unscaled and before they clip."""
    norm = engine.get_global_grad_norm()
    if norm is None:
        return
    details = {"limit": json_value(engine.gradient_clipping()) or None}
    if isinstance(norm, float):
        details["norm"] = norm
    event = recorder.event(Kind.FRAMEWORK_CLIP, "engine.step", details)
    recorder.read(event, Role.GRADIENT_NORM, tensors_in(norm))


def _update(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    model = recorder.catalog.place(engine)[0]
    parameters = recorder.catalog.parameters(model) if model else TensorList.of(())
    slices = {1: _slices_of_groups, 2: _slices_of_groups, 3: _slices_of_partitions}
    locate = slices.get(engine.zero_optimization_stage())

    def applied(stepping: Any) -> Iterator[NamedTensor]:
        """The part of each parameter's gradient that this rank's flat partitions hold."""
        flats = {id(flat) for group in stepping.param_groups for flat in group["params"]}
        for named in parameters:
            found = locate(engine.optimizer, named.tensor) if locate else None
            if found and id(found.flat) in flats and found.flat.grad is not None:
                with operators_unobserved():
                    local = found.flat.grad.detach()[found.offset : found.offset + found.length]
                yield NamedTensor(named.name, local, named.owner, "", found.placement)

    def outcome() -> dict[str, Any]:
        _note_global_norm(recorder, engine)
        return {"skipped": not engine.was_step_applied()}

    yield from observe_update(
        recorder,
        recorder.labels.of(engine),
        engine.optimizer,
        wraps=True,
        subject=UpdateTarget(lambda: parameters, applied if locate else None),
        outcome=outcome,
    )


class _Slice(NamedTuple):
    flat: torch.Tensor
    offset: int
    length: int
    placement: FlatSlice


def _slices_of_groups(zero: Any, parameter: Any) -> _Slice | None:
    """ZeRO 1 and 2 lay a group's parameters end to end, and give each rank a stretch."""
    if (mapping := getattr(parameter, "_hp_mapping", None)) is None:
        return None
    here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
    flat = zero.single_partition_of_fp32_groups[mapping.param_group_index]
    return _Slice(flat, here.start, here.numel, FlatSlice(tuple(parameter.shape), there.start))


def _slices_of_partitions(zero: Any, parameter: Any) -> _Slice | None:
    """ZeRO 3 gives each rank a slice of every parameter."""
    if (position := zero.grad_position.get(zero.get_param_id(parameter))) is None:
        return None
    placement, count = _partition(parameter)
    return _Slice(zero.fp32_partitioned_groups_flat[position[0]], position[1], count, placement)


def _find_piece(named: NamedTensor) -> list[NamedTensor] | None:
    partition: torch.Tensor | None = vars(named.tensor).get("ds_tensor")
    if partition is None:
        return None
    placement, count = _partition(named.tensor)
    if count < partition.numel():
        with operators_unobserved():
            partition = partition.detach()[:count]
    return [named._replace(tensor=partition, placement=placement)]


def _partition(parameter: Any) -> tuple[FlatSlice, int]:
    """The last partition ends in padding, which may be uninitialised."""
    size, whole = parameter.ds_tensor.ds_numel, parameter.ds_numel
    # torch.distributed has forgotten the group by the time the process exits.
    start = min(parameter.ds_process_group.rank() * size, whole)
    return FlatSlice(tuple(parameter.ds_shape), start), min(size, whole - start)
