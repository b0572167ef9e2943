"""Records the updates of Megatron-Core's optimizers, with their clipping and loss scaling.

They are no `torch.optim.Optimizer`. Each holds one, which sees float32 master weights, or under the
distributed optimizer flat slices of those. The outer `step` counts as the update, and the master
weights go by the names of the model's parameters.
"""

import functools
import itertools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint.placement import Block, FlatSlice
from ranktrace._tracer.format.event_details import ClipDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.freed_losses import freed_losses, losses_in
from ranktrace._tracer.runtime.models.weights import existing_gradients
from ranktrace._tracer.runtime.patching import Observation, intercept, intercept_subclasses
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import (
    UpdateTarget,
    json_value,
    master_weights,
    observe_update,
    parameters_of,
)
from ranktrace._tracer.runtime.tensors.named import NamedTensor, Scattered, tensors_in
from ranktrace._tracer.runtime.tensors.tensor_list import TensorKeys, TensorList

MODULE = "megatron.core.optimizer.optimizer"
_SCALER_MODULE = "megatron.core.optimizer.grad_scaler"

# The attributes in which an optimizer lists model parameters, and in the same order their masters.
_PAIRED_GROUPS = (
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),  # if the inner optimizer has the float32 copy
    ("model_fp32_groups", "shard_fp32_groups"),
)


class _UpdatedWeights(NamedTuple):
    """What is read after an optimizer's step. It holds while the models' keys stay the same."""

    model_keys: TensorKeys
    weights: TensorList


_updated_weights: IdentityMap[Any, _UpdatedWeights] = IdentityMap()  # by the outermost optimizer


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the steps of all of Megatron's optimizer classes, and its loss scalers."""
    base = module.MegatronOptimizer
    intercept_subclasses(recorder, base, {"step": functools.partial(_step, recorder)})
    intercept(recorder, base, "scale_loss", functools.partial(_scale_loss, recorder))
    scaler_class = sys.modules[_SCALER_MODULE].MegatronGradScaler
    update_scale = functools.partial(_update_scale, recorder)
    intercept_subclasses(recorder, scaler_class, {"update": update_scale})


# The update


def _step(recorder: Recorder, optimizer: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    if recorder.enclosing(Kind.OPTIMIZER_STEP):  # `super().step()`, or a part of a chain
        return
    weights = _weights_to_read(recorder, optimizer)
    target = UpdateTarget(lambda: weights, functools.partial(_applied_gradients, recorder))

    def read_result(result: tuple[bool, Any, Any]) -> bool:
        was_applied, norm, _ = result
        _record_norm(recorder, optimizer, norm)  # here, so that it lies inside the step's span
        return was_applied

    label = recorder.labels.of(optimizer)
    yield from observe_update(
        recorder, label, optimizer, is_wrapper=True, target=target, read_result=read_result
    )


def _record_norm(recorder: Recorder, optimizer: Any, norm: Any) -> None:
    """Megatron measures the norm over all ranks, unscaled and before it clips."""
    limit = json_value(getattr(getattr(optimizer, "config", None), "clip_grad", None)) or None
    is_number = isinstance(norm, float)
    if norm is None or (is_number and norm == 0 and limit is None):  # it was not measured
        return
    details: ClipDetails = {"limit": limit}
    if is_number:
        details["norm"] = norm
    event = recorder.event(Kind.FRAMEWORK_CLIP, "optimizer.step", details)
    recorder.read(event, Role.GRADIENT_NORM, tensors_in(norm))


def _applied_gradients(recorder: Recorder, inner: Any) -> TensorList:
    masters = master_weights.get(inner)
    if not masters:  # it has copies of its own, as the one that offloads to the CPU does
        masters = TensorList.of(parameters_of(recorder, recorder.labels.of(inner), inner))
    # `decoupled_grad` holds a gradient whose dtype is not its parameter's.
    gradients = [vars(each).get("decoupled_grad", each.grad) for each in masters.tensors]
    return existing_gradients(masters, gradients)


# Master weights


def _weights_to_read(recorder: Recorder, optimizer: Any) -> TensorList:
    """Return the weights that a step leaves updated, and name the master weights inside it."""
    parameters = recorder.catalog.all_parameters()
    known = _updated_weights.get(optimizer)
    if known and known.model_keys is parameters.keys:
        return known.weights

    weights: list[NamedTensor] = []
    for part, is_dealt_out in _parts(optimizer):
        masters = list(_masters(part, parameters, is_dealt_out=is_dealt_out))
        master_weights[part.optimizer] = TensorList.of(masters)
        if _is_sliced(part) or is_dealt_out:
            weights += _weights_after_sharded_step(part, parameters, masters)
        else:
            names = {(master.owner, master.name) for master in masters}
            weights += [named for named in parameters if (named.owner, named.name) in names]
    # A chain has the experts in a part of their own, and each chunk may have one.
    order = {(named.owner, named.name): index for index, named in enumerate(parameters)}
    unique = {(named.owner, named.name): named for named in weights}
    listed = TensorList.of(unique[key] for key in sorted(unique, key=order.__getitem__))
    _updated_weights[optimizer] = _UpdatedWeights(parameters.keys, listed)
    return listed


def _parts(optimizer: Any, is_dealt_out: bool = False) -> Iterator[tuple[Any, bool]]:
    """Yield the optimizers that hold one of torch's, out of any chains.

    Each comes with whether whole parameters are dealt out to the ranks, as the layer-wise
    optimizer does.
    """
    attributes = vars(optimizer)
    if attributes.get("optimizer") is not None:
        yield optimizer, is_dealt_out
    is_dealt_out = is_dealt_out or hasattr(optimizer, "allgather_params")
    # The second is the list of a multimodal model's optimizer.
    for part in attributes.get("chained_optimizers") or attributes.get("_active_optimizers", ()):
        yield from _parts(part, is_dealt_out)


def _is_sliced(part: Any) -> bool:
    return hasattr(part, "gbuf_ranges") and part.data_parallel_group.size() > 1


def _masters(part: Any, parameters: TensorList, *, is_dealt_out: bool) -> Iterator[NamedTensor]:
    """Yield the tensors of the inner optimizer, under the names of the models' parameters."""
    optimized: dict[int, torch.Tensor] = {}
    for group in part.optimizer.param_groups:
        optimized |= {id(tensor): tensor for tensor in group["params"]}
    by_parameter = dict(optimized)  # a float32 parameter may be its own master
    for parameter_groups, master_groups in _PAIRED_GROUPS:
        of_model = itertools.chain(*getattr(part, parameter_groups, ()))
        of_optimizer = itertools.chain(*getattr(part, master_groups, ()))
        for parameter, master in zip(of_model, of_optimizer, strict=False):
            if id(master) in optimized:
                by_parameter[id(parameter)] = master

    for named in parameters:
        master = by_parameter.get(id(named.tensor))
        if master is None:
            continue
        piece = named._replace(tensor=master)
        if hasattr(part, "gbuf_ranges"):
            start = part._get_model_param_range_map(named.tensor)["param"].start
            piece = piece._replace(placement=_slice_placement(named, start))
        if _is_sliced(part) or is_dealt_out:
            piece = piece._replace(replicas="")
        yield piece


def _slice_placement(parameter: NamedTensor, start: int) -> FlatSlice | Scattered:
    """Return where a flat slice of this rank's parameter lies in the whole parameter."""
    placement = parameter.placement
    if placement is None:
        return FlatSlice(tuple(parameter.tensor.shape), start)
    whole_shape = placement.whole_shape
    if isinstance(placement, Block) and whole_shape[1:] == parameter.tensor.shape[1:]:
        row_length = parameter.tensor.shape[1:].numel()
        return FlatSlice(whole_shape, placement.offsets[0] * row_length + start)
    return Scattered(whole_shape)  # a stretch of some columns is no stretch of the whole


def _weights_after_sharded_step(
    part: Any, parameters: TensorList, masters: list[NamedTensor]
) -> list[NamedTensor]:
    """Return the weights of all replicas' shards, or only this rank's if the others come later."""
    ddp_config = getattr(part, "ddp_config", part.config)
    if ddp_config.overlap_param_gather or not _is_sliced(part):
        return masters
    in_buffers: set[int] = set()
    for buffer in part.buffers:
        in_buffers.update(map(id, buffer.params))
    return [named for named in parameters if id(named.tensor) in in_buffers]


# Loss scaling


def _scaler_of(optimizer: Any) -> Any:
    for part, _ in _parts(optimizer):
        return getattr(part, "grad_scaler", None)
    return None


def _scaler_label(recorder: Recorder, scaler: Any) -> str:
    label = recorder.labels.of(scaler)
    if recorder.is_first_time((Kind.SCALER, label)):
        recorder.event(Kind.SCALER, label, stack=recorder.origins.get(scaler))
    return label


def _scale_loss(recorder: Recorder, optimizer: Any, /, loss: torch.Tensor) -> Observation:
    """The schedules call this also where there is no scaler, and then it multiplies by 1."""
    scaler = _scaler_of(optimizer)
    kept = freed_losses.get(loss)
    if scaler is None:
        scaled = yield
    else:
        with recorder.span(Kind.SCALE_LOSS, _scaler_label(recorder, scaler)) as span:
            span.read(Role.LOSS, losses_in(tensors_in(loss)))
            scaled = yield
            span.read(Role.LOSS_SCALE, tensors_in(scaler.scale))
    if kept is not None:  # so the product is of uninitialised memory too
        freed_losses[scaled] = kept if scaler is None else []


def _update_scale(recorder: Recorder, scaler: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    if recorder.enclosing(Kind.SCALER_UPDATE):
        return
    with recorder.span(Kind.SCALER_UPDATE, _scaler_label(recorder, scaler)) as span:
        yield
        span.read(Role.LOSS_SCALE, tensors_in(scaler.scale))
