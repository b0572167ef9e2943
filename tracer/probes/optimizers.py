"""Optimizer calls, also the empty ones of wrappers: hyperparameters, gradients and new weights."""

import functools
from typing import Any

from torch.optim import Optimizer

from ..format.vocabulary import Kind
from ..runtime.patching import Observation, intercept_subclasses
from ..runtime.recorder import Recorder
from ..runtime.updates import observe_update


def install(recorder: Recorder) -> None:
    # Optimizer hooks would miss wrappers, which never call Optimizer.__init__.
    probes = {"step": _step, "zero_grad": _zero_grad}
    bound = {name: functools.partial(probe, recorder) for name, probe in probes.items()}
    intercept_subclasses(recorder, Optimizer, {**bound})


def _step(recorder: Recorder, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any) -> Observation:
    label = recorder.labels.of(optimizer)
    if any(span.subject == label for span in recorder.enclosing(Kind.OPTIMIZER_STEP)):
        return  # super().step()
    is_wrapper = any(
        value is not optimizer and hasattr(type(value), "step") and hasattr(value, "param_groups")
        for value in vars(optimizer).values()
    )
    yield from observe_update(recorder, label, optimizer, is_wrapper=is_wrapper)


def _zero_grad(
    recorder: Recorder, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any
) -> Observation:
    if not recorder.enclosing(Kind.ZERO_GRAD):
        with recorder.span(Kind.ZERO_GRAD, recorder.labels.of(optimizer)):
            yield
