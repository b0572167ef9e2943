"""Records which ranks DistributedDataParallel makes replicas, and what its reducer knows.

The reducer fixes its parameters when the model is wrapped. Each forward pass therefore records
which parameters have been added, unfrozen or frozen since.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.format.event_details import DdpForwardDetails, DdpWrapDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import Replication, TrackedModel
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import replica_set
from ranktrace._tracer.torch_private.distributed import ddp_comm_hook, group_ranks
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.modules import COMPILED

MODULE = "torch.nn.parallel"


@dataclass(frozen=True)
class _WrappedModule:
    model: TrackedModel
    prefix: str  # of the wrapped module's names within that model
    reduced_ids: frozenset[int]  # they stay valid because the reducer holds these parameters


_wrapped: IdentityMap[Any, _WrappedModule] = IdentityMap()  # by the DDP wrapper


def install(recorder: Recorder, parallel: ModuleType) -> None:
    """Observe DDP's construction, `forward` and `no_sync`."""
    ddp_class = parallel.DistributedDataParallel
    recorder.catalog.wrapper_classes += [ddp_class, parallel.DataParallel]
    for constructor in ("__init__", "__setstate__"):
        intercept(recorder, ddp_class, constructor, functools.partial(_construct, recorder))
    intercept(recorder, ddp_class, "forward", functools.partial(_forward, recorder))
    ddp_class.no_sync = _observed_no_sync(recorder, ddp_class.no_sync)


def adopt(recorder: Recorder, instance: Any) -> None:
    """Record a wrapper from before recording began. Its first forward needs names and replicas."""
    if issubclass(type(instance), torch.nn.parallel.DistributedDataParallel):
        _record_wrap(recorder, instance)


def _construct(recorder: Recorder, ddp: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    _record_wrap(recorder, ddp)


def _record_wrap(recorder: Recorder, ddp: Any) -> None:
    ranks = group_ranks(ddp.process_group)
    ignored = frozenset(name.removeprefix(f"{COMPILED}.") for name in ddp.parameters_to_ignore)
    replication = Replication(replica_set(ranks), ignored)
    model, path = recorder.catalog.place_wrapped(ddp.module, replication)
    if earlier := _wrapped.get(ddp):  # adopted again by a later recording, with the same reducer
        reduced_ids = earlier.reduced_ids
    else:
        reduced_ids = frozenset(id(p) for p in ddp.module.parameters() if p.requires_grad)
    _wrapped[ddp] = _WrappedModule(model, f"{path}." if path else "", reduced_ids)
    declare_model(recorder, model)
    details: DdpWrapDetails = {
        "model": model.label,
        "module": path,
        "ranks": sorted(ranks),
        "find_unused_parameters": ddp.find_unused_parameters,
        "static_graph": ddp.static_graph,
        "broadcast_buffers": bool(ddp.will_sync_module_buffers()),
    }
    recorder.event(Kind.DDP_WRAP, recorder.labels.of(ddp), details)


def _forward(recorder: Recorder, ddp: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    """This is where DDP decides whether the next backward is synchronised."""
    wrapped = _wrapped.get(ddp)
    if wrapped is None or not torch.is_grad_enabled():
        return
    unknown = []
    frozen = []
    for name, tensor, _, replicas, _, _ in recorder.catalog.parameters(wrapped.model):
        if replicas and name.startswith(wrapped.prefix):
            is_reduced = id(tensor) in wrapped.reduced_ids
            if tensor.requires_grad and not is_reduced:
                unknown.append(name)
            elif not tensor.requires_grad and is_reduced:
                frozen.append(name)
    hook = ddp_comm_hook(ddp)
    details: DdpForwardDetails = {
        "sync": bool(ddp.require_backward_grad_sync),
        "unknown": unknown,
        "frozen": frozen,
        "hook": None if hook is None else getattr(hook, "__name__", type(hook).__name__),
    }
    recorder.event(Kind.DDP_FORWARD, recorder.labels.of(ddp), details)
    yield from ()


def _observed_no_sync(recorder: Recorder, no_sync: Callable[..., Any]) -> Callable[..., Any]:
    """Return `no_sync` with a span around its `with` block, which a probe could not enclose."""

    def begin(ddp: object) -> Any:
        return recorder.span(Kind.NO_SYNC, recorder.labels.of(ddp))

    def region(ddp: object) -> Iterator[None]:
        span = None if is_compiling() else recorder.guarded(begin, ddp)
        try:
            with no_sync(ddp):
                yield
        finally:
            if span is not None:
                recorder.guarded(span.end)

    hide_from_dynamo(region, callees_too=False)
    return functools.wraps(no_sync)(contextlib.contextmanager(region))
