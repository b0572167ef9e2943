"""Steps of learning-rate schedulers, with the rate that each leaves behind."""

import functools
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ..format.vocabulary import Kind
from ..runtime.patching import Observation, intercept_subclasses
from ..runtime.recorder import Recorder
from ..runtime.updates import hyperparameters


def install(recorder: Recorder) -> None:
    intercept_subclasses(recorder, LRScheduler, {"step": functools.partial(_step, recorder)})


def _step(recorder: Recorder, scheduler: Any, /, *args: Any, **kwargs: Any) -> Observation:
    position = getattr(scheduler, "last_epoch", None)
    # The constructor steps once, and composite schedulers step their children.
    if position == -1 or recorder.enclosing(Kind.SCHEDULER_STEP):
        return
    details = {
        "optimizer": recorder.labels.of(scheduler.optimizer),
        "has_argument": any(value is not None for value in (*args, *kwargs.values())),
        "horizon": _horizon(scheduler),
    }
    with recorder.span(Kind.SCHEDULER_STEP, recorder.labels.of(scheduler), details) as span:
        yield
        position = getattr(scheduler, "last_epoch", None)
        span.outcome["position"] = position if isinstance(position, int | float) else None
        span.outcome["lr"] = [group.get("lr") for group in hyperparameters(scheduler.optimizer)]


def _horizon(scheduler: Any) -> int | None:
    """The number of steps that the schedule was laid out for, where it says so."""
    stated = [getattr(scheduler, name, None) for name in ("T_max", "total_steps", "total_iters")]
    # transformers and diffusers bind theirs into a LambdaLR.
    for function in getattr(scheduler, "lr_lambdas", ()):
        stated.append(getattr(function, "keywords", {}).get("num_training_steps"))
    return next((value for value in stated if isinstance(value, int)), None)
