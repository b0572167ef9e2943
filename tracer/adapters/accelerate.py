"""Accelerate: its `backward` and its scheduler may do more than their names say."""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "accelerate.accelerator"


def install(recorder: Recorder, module: ModuleType) -> None:
    intercept(recorder, module.Accelerator, "backward", functools.partial(_backward, recorder))
    intercept(recorder, module.AcceleratedScheduler, "step", functools.partial(_advance, recorder))


def _backward(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    with recorder.span(Kind.FRAMEWORK_BACKWARD, "accelerator.backward"):
        yield


def _advance(recorder: Recorder, scheduler: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    own = vars(scheduler)  # a subclass need not have these
    details = {
        "framework": "Accelerate",
        "per_process": bool(own.get("step_with_optimizer") and not own.get("split_batches")),
    }
    with recorder.span(Kind.FRAMEWORK_SCHEDULER_STEP, recorder.labels.of(scheduler), details):
        yield
