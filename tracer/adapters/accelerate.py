"""Records Accelerate's `backward` and scheduler step, which may do more than their names say.

Under DeepSpeed, `accelerator.backward` also updates the weights. An accelerated scheduler steps the
real one once for each process.
"""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.format.event_details import FrameworkSchedulerStepDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "accelerate.accelerator"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Put a span around each of the two calls, so that rules see what happens inside them."""
    intercept(recorder, module.Accelerator, "backward", functools.partial(_backward, recorder))
    intercept(recorder, module.AcceleratedScheduler, "step", functools.partial(_step, recorder))


def _backward(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    with recorder.span(Kind.FRAMEWORK_BACKWARD, "accelerator.backward"):
        yield


def _step(recorder: Recorder, scheduler: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    attributes = vars(scheduler)  # a subclass need not have these
    per_process = attributes.get("step_with_optimizer") and not attributes.get("split_batches")
    details: FrameworkSchedulerStepDetails = {
        "framework": "Accelerate",
        "per_process": bool(per_process),
    }
    with recorder.span(Kind.FRAMEWORK_SCHEDULER_STEP, recorder.labels.of(scheduler), details):
        yield
