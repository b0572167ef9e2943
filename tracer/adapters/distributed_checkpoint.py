"""torch.distributed.checkpoint steps a fresh optimizer on zeros, to make it build its state."""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import BUILD_OPTIMIZER_STATE

MODULE = "torch.distributed.checkpoint.state_dict"


def install(recorder: Recorder, module: ModuleType) -> None:
    intercept(recorder, module, BUILD_OPTIMIZER_STATE, functools.partial(_build, recorder))


def _build(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    recorder.thread.is_building_optimizer_state = True
    try:
        yield
    finally:
        recorder.thread.is_building_optimizer_state = False
