"""Marks the trace when the program sets up a library that moves tensors without c10d.

Their kernels write straight into other GPUs' memory, so the probe of collectives sees no call.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple

from ranktrace._tracer.format.event_details import GapDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder


class _Transport(NamedTuple):
    name: str
    module: str
    owner: str  # a class in that module, or empty for the module itself
    setup: str  # the function that every use begins with


_TRANSPORTS = (
    _Transport(
        "symmetric memory", "torch.distributed._symmetric_memory", "_SymmetricMemory", "rendezvous"
    ),
    _Transport("DeepEP", "deep_ep", "Buffer", "__init__"),
    _Transport("NVSHMEM", "nvshmem.core", "", "init"),
    _Transport(
        "TransformerEngine's user buffers",
        "transformer_engine.pytorch.module.base",
        "",
        "initialize_ub",
    ),
)


def install(recorder: Recorder) -> None:
    """Observe each library's set-up, once the program has imported it."""
    for transport in _TRANSPORTS:
        when_imported(transport.module, functools.partial(_watch, recorder, transport))


def _watch(recorder: Recorder, transport: _Transport, module: ModuleType) -> None:
    owner = getattr(module, transport.owner, None) if transport.owner else module
    if owner is not None and hasattr(owner, transport.setup):
        probe = functools.partial(_set_up, recorder, transport.name)
        intercept(recorder, owner, transport.setup, probe, commit=False)


def _set_up(recorder: Recorder, name: str, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    if recorder.is_first_time((Kind.GAP, name)):
        cause = f"transfers through {name} bypass torch.distributed, and are not recorded"
        recorder.event(Kind.GAP, details=GapDetails(cause=cause, unread=Kind.COLLECTIVE))
