"""torch's pipelines: a stage learns its shapes from a forward pass on uninitialised memory."""

import functools
from types import ModuleType
from typing import Any

from ..runtime.patching import Observation, intercept
from ..runtime.recorder import Recorder
from ..torch_private import PIPELINE_SHAPE_INFERENCE

MODULE = "torch.distributed.pipelining.stage"


def install(recorder: Recorder, module: ModuleType) -> None:
    for name in PIPELINE_SHAPE_INFERENCE:
        if hasattr(module.PipelineStage, name):
            intercept(recorder, module.PipelineStage, name, functools.partial(_infer, recorder))


def _infer(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    """Its values mean nothing and differ in every run, so none is read."""
    recorder.pauses += 1
    try:
        yield
    finally:
        recorder.pauses -= 1
