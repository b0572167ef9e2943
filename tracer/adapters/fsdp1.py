"""FullyShardedDataParallel: cuts its flat parameters back into the user's own, and their slices."""

import functools
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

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
from ranktrace._tracer.torch_private.tensors import (
    FlatLayout,
    fsdp_handle,
    fsdp_layout,
    fsdp_replica_ranks,
    operators_unobserved,
)

MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"

# By the id of a flat parameter, or of one of the user's with its number there. The wrapper holds
# the parameters, so an id is valid for as long as the wrapper lives.
_wrappers: dict[int, tuple[weakref.ref[Any], int | None]] = {}


def install(recorder: Recorder, module: ModuleType) -> None:
    wrapper = module.FullyShardedDataParallel
    intercept(recorder, wrapper, "__init__", _wrap)
    intercept(recorder, wrapper, "clip_grad_norm_", functools.partial(_clip, recorder))


def _clip(
    recorder: Recorder, _wrapper: Any, /, max_norm: Any = None, norm_type: Any = 2
) -> Observation:
    """It returns the norm over all shards."""
    details = norm_details(max_norm, norm_type)
    result = yield
    event = recorder.event(Kind.FRAMEWORK_CLIP, "FSDP.clip_grad_norm_", details)
    recorder.read(event, Role.GRADIENT_NORM, tensors_in(result))


def _wrap(wrapper: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    if (handle := fsdp_handle(wrapper)) is None:
        return
    if _find_pieces not in piece_finders:  # only now, since most that import FSDP never use it
        piece_finders.append(_find_pieces)
    keys: dict[int, int | None] = {id(handle.flat_param): None}
    keys |= {id(tensor): number for number, tensor in enumerate(fsdp_layout(handle).originals)}
    reference = weakref.ref(wrapper, lambda _: [_wrappers.pop(key, None) for key in keys])
    _wrappers.update({key: (reference, number) for key, number in keys.items()})


def _find_pieces(named: NamedTensor) -> list[NamedTensor] | None:
    reference, number = _wrappers.get(
        id(named.tensor if named.parameter is None else named.parameter), (None, None)
    )
    if reference is None or (wrapper := reference()) is None:
        return None
    layout = fsdp_layout(fsdp_handle(wrapper))
    named = named._replace(replicas=replica_set(fsdp_replica_ranks(wrapper)), parameter=None)
    if number is None:
        with operators_unobserved():
            return list(_cut(named, layout))
    part = layout.parts[number]
    if named.tensor.shape == part.shape and part.length != part.shape.numel():
        return [named._replace(replicas="")]  # gathered for the moment
    if named.tensor.numel() != part.length:
        return []
    return [named._replace(placement=FlatSlice(tuple(part.shape), part.start))]


def _cut(flat: NamedTensor, layout: FlatLayout) -> Iterator[NamedTensor]:
    prefix, tensor = flat.name.removesuffix(layout.attribute), flat.tensor.detach()
    if tensor.dim() != 1 or not _has_memory(tensor):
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


def _has_memory(tensor: torch.Tensor) -> bool:
    """A view of freed storage cannot even be made."""
    return tensor.untyped_storage().nbytes() > 0
