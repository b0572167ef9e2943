"""Cuts the flat parameters of FullyShardedDataParallel back into the user's own parameters.

It also records FSDP's own gradient clipping.
"""

import functools
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ranktrace._tracer.fingerprint.placement import FlatSlice
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.probes.clipping import norm_details
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import (
    NamedTensor,
    piece_finders,
    replica_set,
    tensors_in,
)
from ranktrace._tracer.torch_private.distributed import (
    FlatLayout,
    fsdp_handle,
    fsdp_layout,
    fsdp_replica_ranks,
)
from ranktrace._tracer.torch_private.tensors import operators_unobserved

MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"


class _ManagedParameter(NamedTuple):
    wrapper: weakref.ref[Any]
    part: int | None  # its index in the flat parameter; None for the flat parameter itself


# By the parameter's id. The wrapper holds its parameters, so an id is valid while that lives.
_managed: dict[int, _ManagedParameter] = {}


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the construction of each wrapper, and its `clip_grad_norm_`."""
    fsdp_class = module.FullyShardedDataParallel
    intercept(recorder, fsdp_class, "__init__", _construct)
    intercept(recorder, fsdp_class, "clip_grad_norm_", functools.partial(_clip, recorder))


def _clip(
    recorder: Recorder, _wrapper: Any, /, max_norm: Any = None, norm_type: Any = 2
) -> Observation:
    details = norm_details(max_norm, norm_type)
    norm_over_all_shards = yield
    event = recorder.event(Kind.FRAMEWORK_CLIP, "FSDP.clip_grad_norm_", details)
    recorder.read(event, Role.GRADIENT_NORM, tensors_in(norm_over_all_shards))


def _construct(wrapper: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    handle = fsdp_handle(wrapper)
    if handle is None:
        return
    if _find_pieces not in piece_finders:  # only now, since most that import FSDP never use it
        piece_finders.append(_find_pieces)
    parts_by_id: dict[int, int | None] = {id(handle.flat_param): None}
    for part, parameter in enumerate(fsdp_layout(handle).originals):
        parts_by_id[id(parameter)] = part

    def forget(_reference: object) -> None:
        for parameter_id in parts_by_id:
            _managed.pop(parameter_id, None)

    reference = weakref.ref(wrapper, forget)
    for parameter_id, index in parts_by_id.items():
        _managed[parameter_id] = _ManagedParameter(reference, index)


def _find_pieces(named: NamedTensor) -> list[NamedTensor] | None:
    """Return the pieces of a parameter that FSDP manages, or of its gradient or optimizer state."""
    parameter = named.tensor if named.parameter is None else named.parameter
    managed = _managed.get(id(parameter))
    if managed is None:
        return None
    wrapper = managed.wrapper()
    if wrapper is None:
        return None
    layout = fsdp_layout(fsdp_handle(wrapper))
    named = named._replace(replicas=replica_set(fsdp_replica_ranks(wrapper)), parameter=None)
    if managed.part is None:
        with operators_unobserved():
            return list(_cut_flat(named, layout))

    # With `use_orig_params`, the user's parameter is a view of the flat one.
    part = layout.parts[managed.part]
    if named.tensor.shape == part.shape and part.length != part.shape.numel():
        return [named._replace(replicas="")]  # gathered for the moment
    if named.tensor.numel() != part.length:
        return []
    return [named._replace(placement=FlatSlice(tuple(part.shape), part.start))]


def _cut_flat(flat: NamedTensor, layout: FlatLayout) -> Iterator[NamedTensor]:
    """Yield the user's parameters in a flat one, which is this rank's shard or gathered whole."""
    prefix = flat.name.removesuffix(layout.attribute)
    tensor = flat.tensor.detach()
    # A view of freed storage cannot even be made.
    if tensor.dim() != 1 or tensor.untyped_storage().nbytes() == 0:
        return
    is_shard = tensor.numel() == layout.shard_size
    for part in layout.parts:
        piece = flat._replace(name=prefix + part.name)
        if is_shard:
            local = tensor[part.offset : part.offset + part.length]
            yield piece._replace(tensor=local, placement=FlatSlice(tuple(part.shape), part.start))
        elif part.whole_offset + part.shape.numel() <= tensor.numel():
            whole = tensor[part.whole_offset : part.whole_offset + part.shape.numel()]
            yield piece._replace(tensor=whole.view(part.shape), replicas="")
