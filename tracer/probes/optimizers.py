"""Records the construction, `step` and `zero_grad` of optimizers, and of their wrappers.

`runtime/steps/optimizer_step.py` says what is read during a step.
"""

import functools
from typing import Any

from torch.optim import Optimizer

from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import (
    Observation,
    intercept,
    intercept_subclasses,
    remember_origins,
)
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.attached_schedulers import declare_attached_scheduler
from ranktrace._tracer.runtime.steps.optimizer_step import (
    container_target,
    held_optimizers,
    observe_update,
)


def install(recorder: Recorder) -> None:
    """Patch every optimizer class. Hooks would miss wrappers, which skip `Optimizer.__init__`."""
    probes = {
        "step": functools.partial(_step, recorder),
        "zero_grad": functools.partial(_zero_grad, recorder),
    }
    intercept_subclasses(recorder, Optimizer, probes)
    remember_origins(recorder, Optimizer)
    intercept(recorder, Optimizer, "add_param_group", functools.partial(_add_group, recorder))


def adopt(recorder: Recorder, instance: object) -> None:
    """Take note of an optimizer that was built before recording began."""
    if not issubclass(type(instance), Optimizer):
        return
    recorder.counter.optimizer_built()
    # A scheduler has bound its optimizer to the `step` that the class had at that time.
    if "step" in vars(instance):
        intercept(recorder, instance, "step", functools.partial(_step, recorder, instance))


def _add_group(recorder: Recorder, optimizer: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    if not getattr(optimizer, "param_groups", None):  # the constructor adds the first group
        recorder.counter.optimizer_built()
    yield from ()


def _step(recorder: Recorder, optimizer: Any, /, *args: Any, **kwargs: Any) -> Observation:
    if recorder.thread.is_building_optimizer_state:
        return
    label = recorder.labels.of(optimizer)
    if any(span.subject == label for span in recorder.enclosing(Kind.OPTIMIZER_STEP)):
        return  # this is `super().step()`
    declare_attached_scheduler(recorder, label, optimizer)
    held = held_optimizers(optimizer)
    target = container_target(recorder, held) if len(held) > 1 else None
    yield from observe_update(
        recorder,
        label,
        optimizer,
        is_wrapper=bool(held),
        has_closure=any(map(callable, (*args, *kwargs.values()))),
        target=target,
    )


def _zero_grad(
    recorder: Recorder, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any
) -> Observation:
    if not recorder.enclosing(Kind.ZERO_GRAD):
        with recorder.span(Kind.ZERO_GRAD, recorder.labels.of(optimizer)):
            yield
