"""torch's pipelines: a stage learns its shapes from a forward pass on uninitialised memory."""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import PIPELINE_SHAPE_INFERENCE

MODULE = "torch.distributed.pipelining.stage"


def install(recorder: Recorder, module: ModuleType) -> None:
    for name in PIPELINE_SHAPE_INFERENCE:
        if hasattr(module.PipelineStage, name):
            intercept(recorder, module.PipelineStage, name, functools.partial(_infer, recorder))
    if hasattr(module.PipelineStage, "scale_grads"):
        intercept(recorder, module.PipelineStage, "scale_grads", functools.partial(_mean, recorder))


def _mean(recorder: Recorder, _stage: Any, /, grad_scale_factor: Any = 1) -> Observation:
    """A schedule turns the sum of its micro-batches' gradients into their mean."""
    yield
    if isinstance(grad_scale_factor, int) and grad_scale_factor > 1:
        details = {"divisor": grad_scale_factor}
        recorder.event(Kind.FRAMEWORK_BACKWARD, "stage.scale_grads", details)


def _infer(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    """Its values mean nothing and differ in every run, so none is read."""
    recorder.pauses += 1
    try:
        yield
    finally:
        recorder.pauses -= 1
