"""Optimizer calls, also the empty ones of wrappers: hyperparameters, gradients and new weights."""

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
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer, observe_update


def install(recorder: Recorder) -> None:
    # Optimizer hooks would miss wrappers, which never call Optimizer.__init__.
    probes = {"step": _step, "zero_grad": _zero_grad}
    bound = {name: functools.partial(probe, recorder) for name, probe in probes.items()}
    intercept_subclasses(recorder, Optimizer, {**bound})
    remember_origins(recorder, Optimizer)
    intercept(recorder, Optimizer, "add_param_group", functools.partial(_constructed, recorder))


def adopt(recorder: Recorder, thing: object) -> None:
    """A scheduler has bound its optimizer to the `step` that the class had at that time."""
    if issubclass(type(thing), Optimizer):
        recorder.counter.optimizer_built()
        if "step" in vars(thing):
            intercept(recorder, thing, "step", functools.partial(_step, recorder, thing))


def _constructed(recorder: Recorder, optimizer: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    if not getattr(optimizer, "param_groups", None):  # its first group
        recorder.counter.optimizer_built()
    yield from ()


def _step(recorder: Recorder, optimizer: Any, /, *args: Any, **kwargs: Any) -> Observation:
    if recorder.thread.is_building_optimizer_state:
        return
    label = recorder.labels.of(optimizer)
    if any(span.subject == label for span in recorder.enclosing(Kind.OPTIMIZER_STEP)):
        return  # super().step()
    closure = any(map(callable, (*args, *kwargs.values())))
    yield from observe_update(
        recorder, label, optimizer, wraps=is_wrapper_optimizer(optimizer), closure=closure
    )


def _zero_grad(
    recorder: Recorder, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any
) -> Observation:
    if not recorder.enclosing(Kind.ZERO_GRAD):
        with recorder.span(Kind.ZERO_GRAD, recorder.labels.of(optimizer)):
            yield
