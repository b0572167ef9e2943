"""Watches what `from_pretrained` allocates without values: missing keys and non-persistent buffers.

The model's `_init_weights` is meant to fill them, which it does only for the tensors it knows.
"""

import functools
from types import ModuleType
from typing import Any

from torch.nn import Module

from ranktrace._tracer.runtime.models.declaration import note_pretrained
from ranktrace._tracer.runtime.models.unwritten import unwritten_tensors
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.modules import own_tensor, own_tensors

MODULE = "transformers.modeling_utils"

_MATERIALISE = "_move_missing_keys_from_meta_to_device"  # since transformers 5


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the method that allocates them, if this version has it."""
    if hasattr(module.PreTrainedModel, _MATERIALISE):
        probe = functools.partial(_materialise, recorder)
        intercept(recorder, module.PreTrainedModel, _MATERIALISE, probe, commit=False)


def _materialise(recorder: Recorder, model: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
    before = []
    for module in model.modules():
        note_pretrained(module)
        before += [(module, name, tensor) for name, tensor in own_tensors(module)]
    yield
    stack = current_stack()
    for module, name, old in before:
        new = own_tensor(module, name)
        if new is not None and new is not old:
            unwritten_tensors(recorder).watch(module, name, new, "materialised", stack)
