"""Handles two things that a stage of `torch.distributed.pipelining` does by itself.

It learns its shapes from a forward pass on uninitialised memory, and it divides its gradients by
the number of micro-batches.
"""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.format.event_details import FrameworkBackwardDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import PIPELINE_SHAPE_INFERENCE

MODULE = "torch.distributed.pipelining.stage"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe those of the stage's methods that this version of torch has."""
    stage = module.PipelineStage
    for name in PIPELINE_SHAPE_INFERENCE:
        if hasattr(stage, name):
            intercept(recorder, stage, name, functools.partial(_infer_shapes, recorder))
    if hasattr(stage, "scale_grads"):
        intercept(recorder, stage, "scale_grads", functools.partial(_scale_grads, recorder))


def _scale_grads(recorder: Recorder, _stage: Any, /, grad_scale_factor: Any = 1) -> Observation:
    """A schedule turns the sum of its micro-batches' gradients into their mean."""
    yield
    if isinstance(grad_scale_factor, int) and grad_scale_factor > 1:
        details: FrameworkBackwardDetails = {"divisor": grad_scale_factor}
        recorder.event(Kind.FRAMEWORK_BACKWARD, "stage.scale_grads", details)


def _infer_shapes(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    """The values in this pass mean nothing and differ in every run, so none is read."""
    recorder.pauses += 1
    try:
        yield
    finally:
        recorder.pauses -= 1
