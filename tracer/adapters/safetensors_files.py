"""Records the tensors that safetensors serialises, as for Trainer, Accelerate and PEFT."""

import functools
import sys
from types import ModuleType
from typing import Any

from ranktrace._tracer.runtime.checkpoints.saved_tensors import (
    is_called_by_torch,
    record_saved_tensors,
)
from ranktrace._tracer.runtime.patching import Observation, observed
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "safetensors.torch"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe `save_file`, which `save_model` calls too, and `save`."""
    replacements = {}
    for function, probe in (module.save_file, _save_file), (module.save, _save):
        replacements[id(function)] = observed(
            recorder, function, functools.partial(probe, recorder)
        )
    # Libraries import these functions by name, perhaps before `ranktrace.record()` was called.
    for importer in list(sys.modules.values()):
        if type(importer) is ModuleType:
            namespace = vars(importer)
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]


def _save_file(
    recorder: Recorder, /, tensors: Any = None, filename: Any = None, *_args: Any, **_kwargs: Any
) -> Observation:
    yield
    record_saved_tensors(recorder, "safetensors", filename, tensors)


def _save(recorder: Recorder, /, tensors: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    if not is_called_by_torch():
        record_saved_tensors(recorder, "safetensors", None, tensors)
