"""Hides the dummy optimizer step of `torch.distributed.checkpoint`.

To make a fresh optimizer build its state, that package steps it on zero gradients. This is not an
update, and must not end a step.
"""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import BUILD_OPTIMIZER_STATE

MODULE = "torch.distributed.checkpoint.state_dict"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the function that makes the dummy step."""
    intercept(recorder, module, BUILD_OPTIMIZER_STATE, functools.partial(build_state, recorder))


def build_state(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    """Keep the optimizer steps inside a call out of the trace."""
    recorder.thread.is_building_optimizer_state = True
    try:
        yield
    finally:
        recorder.thread.is_building_optimizer_state = False
