"""Records parameters and buffers that a model uses although nothing has written them.

This file sees where they are allocated: by `to_empty`, which `skip_init` calls too, or in a
module's constructor. `runtime/models/unwritten.py` follows them from there.
"""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from ranktrace._tracer.runtime.models.constructors import ConstructorWatch
from ranktrace._tracer.runtime.models.unwritten import unwritten_tensors
from ranktrace._tracer.runtime.patching import (
    Observation,
    guarded_hook,
    intercept,
    intercept_outermost,
)
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.modules import CONVERT_TENSORS, own_tensors


def install(recorder: Recorder) -> None:
    """Observe `to_empty`, conversions, and the construction of modules."""
    probe = _AllocationProbe(recorder)
    intercept(recorder, Module, "to_empty", probe.to_empty, commit=False)
    intercept(recorder, Module, "__init__", probe.construct, commit=False)
    intercept_outermost(recorder, Module, CONVERT_TENSORS, unwritten_tensors(recorder).convert)
    on_registration = guarded_hook(recorder, probe.register, commit=False)
    register_module_parameter_registration_hook(on_registration)
    register_module_buffer_registration_hook(on_registration)


class _AllocationProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._unwritten = unwritten_tensors(recorder)
        self._constructors = ConstructorWatch()
        recorder.hooks.on_exit.append(self._constructors.forget_classes)

    def to_empty(self, module: Module, /, *, recurse: Any = True, **_kwargs: Any) -> Observation:
        yield
        stack = current_stack()
        for owner in Module.modules(module) if recurse else [module]:
            for name, tensor in own_tensors(owner):
                self._unwritten.watch(owner, name, tensor, "materialised", stack)

    def construct(self, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        self._constructors.follow(module)
        yield from ()

    def register(self, module: Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and self._constructors.is_uninitialised(tensor):
            self._unwritten.watch(module, name, tensor, "constructor", current_stack())
