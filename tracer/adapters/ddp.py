"""DistributedDataParallel: which ranks are replicas, and what its reducer knows at each forward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import Replication, TrackedModel
from ranktrace._tracer.runtime.models.weights import declare_model
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import replica_set
from ranktrace._tracer.torch_private.tensors import (
    COMPILED,
    ddp_comm_hook,
    group_ranks,
    hide_from_dynamo,
)

MODULE = "torch.nn.parallel"


@dataclass(frozen=True)
class _Wrap:
    model: TrackedModel
    prefix: str
    reduced: frozenset[int]  # ids, which stay valid because the reducer holds these parameters


_wraps: IdentityMap[Any, _Wrap] = IdentityMap()


def install(recorder: Recorder, parallel: ModuleType) -> None:
    wrapper = parallel.DistributedDataParallel
    recorder.catalog.wrapper_classes += [wrapper, parallel.DataParallel]
    for constructor in ("__init__", "__setstate__"):
        intercept(recorder, wrapper, constructor, functools.partial(_wrap, recorder))
    intercept(recorder, wrapper, "forward", functools.partial(_forward, recorder))
    wrapper.no_sync = _observed_no_sync(recorder, wrapper.no_sync)


def adopt(recorder: Recorder, thing: Any) -> None:
    """Before its first forward, which must already know the names and the replicas."""
    if issubclass(type(thing), torch.nn.parallel.DistributedDataParallel):
        _describe_wrap(recorder, thing)


def _wrap(recorder: Recorder, ddp: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    _describe_wrap(recorder, ddp)


def _describe_wrap(recorder: Recorder, ddp: Any) -> None:
    catalog, ranks = recorder.catalog, group_ranks(ddp.process_group)
    ignored = frozenset(name.removeprefix(f"{COMPILED}.") for name in ddp.parameters_to_ignore)
    model, path = catalog.place_wrapped(ddp.module, Replication(replica_set(ranks), ignored))
    reduced = frozenset(id(tensor) for tensor in ddp.module.parameters() if tensor.requires_grad)
    earlier = _wraps.get(ddp)
    _wraps[ddp] = _Wrap(model, f"{path}." if path else "", earlier.reduced if earlier else reduced)
    declare_model(recorder, model)
    details = {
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
    if (wrap := _wraps.get(ddp)) is None or not torch.is_grad_enabled():
        return
    unknown, frozen = [], []
    for name, tensor, _, replicas, *_ in recorder.catalog.parameters(wrap.model):
        if replicas and name.startswith(wrap.prefix):
            if tensor.requires_grad and id(tensor) not in wrap.reduced:
                unknown.append(name)
            elif not tensor.requires_grad and id(tensor) in wrap.reduced:
                frozen.append(name)
    hook = ddp_comm_hook(ddp)
    details = {
        "sync": bool(ddp.require_backward_grad_sync),
        "unknown": unknown,
        "frozen": frozen,
        "hook": None if hook is None else getattr(hook, "__name__", type(hook).__name__),
    }
    recorder.event(Kind.DDP_FORWARD, recorder.labels.of(ddp), details)
    yield from ()


def _observed_no_sync(recorder: Recorder, no_sync: Callable[..., Any]) -> Callable[..., Any]:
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
