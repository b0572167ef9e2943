"""Steps of learning-rate schedulers, with the rate that each leaves behind.

A subclass may lack any of torch's attributes, or compute them. So they are read from the instance's
own dictionary, which calls none of the user's code.
"""

import functools
import inspect
import math
import numbers
from types import FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept_subclasses, remember_origin
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import json_value
from ranktrace._tracer.runtime.steps.schedule_numbers import bound_numbers
from ranktrace._tracer.torch_private.tensors import MILESTONES, SCHEDULER_PARTS


def install(recorder: Recorder) -> None:
    step, origin = (functools.partial(probe, recorder) for probe in (_step, remember_origin))
    intercept_subclasses(recorder, LRScheduler, {"step": step, "__init__": origin})


def _step(recorder: Recorder, scheduler: Any, /, *args: Any, **kwargs: Any) -> Observation:
    # The constructor steps once, and composite schedulers step their children.
    if _position(scheduler) == -1 or recorder.enclosing(Kind.SCHEDULER_STEP):
        return
    # A wrapper with no optimizer of its own: the scheduler inside it is observed instead.
    if (optimizer := _optimizer(scheduler)) is None:
        return
    label = recorder.labels.of(scheduler)
    if recorder.is_first_time((Kind.SCHEDULER, label)):
        parts = [scheduler, *_listed(scheduler, SCHEDULER_PARTS)]
        facts = {
            "classes": [type(part).__name__ for part in parts],
            "position": _position(scheduler),
            "numbers": bound_numbers(_own_functions(parts)),
        }
        recorder.event(Kind.SCHEDULER, label, facts, stack=recorder.origins.get(scheduler))
    details = {
        "optimizer": recorder.labels.of(optimizer),
        "has_argument": any(value is not None for value in (*args, *kwargs.values())),
        "horizon": _horizon(scheduler),
    }
    with recorder.span(Kind.SCHEDULER_STEP, label, details) as span:
        yield
        span.outcome["position"] = _position(scheduler)
        groups = getattr(optimizer, "param_groups", ())
        span.outcome["lr"] = [json_value(group.get("lr")) for group in groups]


def _optimizer(scheduler: Any) -> Any:
    own = vars(scheduler)
    if own.get("optimizer") is not None:
        return own["optimizer"]
    return next((value for value in own.values() if issubclass(type(value), Optimizer)), None)


def _listed(scheduler: Any, name: str) -> list[Any]:
    value = vars(scheduler).get(name)
    return list(value) if type(value) in (list, tuple) else []


def _number(value: Any) -> float | None:
    if type(value) is int:
        return value
    if value is not None and issubclass(type(value), numbers.Real) and math.isfinite(value):
        return float(value)
    return None


def _position(scheduler: Any) -> float | None:
    return _number(vars(scheduler).get("last_epoch"))


def _horizon(scheduler: Any) -> int | None:
    """The number of steps that the schedule was laid out for, where it says so."""
    parts, milestones = _listed(scheduler, SCHEDULER_PARTS), _listed(scheduler, MILESTONES)
    if parts and milestones and issubclass(type(parts[-1]), LRScheduler):  # SequentialLR
        start, length = _number(milestones[-1]), _horizon(parts[-1])
        return None if start is None or length is None else int(start) + length
    stated = [vars(scheduler).get(name) for name in ("T_max", "total_steps", "total_iters")]
    # transformers binds its own into a LambdaLR.
    for function in _listed(scheduler, "lr_lambdas"):
        if type(function) is functools.partial:
            stated.append(function.keywords.get("num_training_steps"))
    return next((round(value) for value in map(_number, stated) if value), None)


def _own_functions(parts: list[Any]) -> list[object]:
    """Those that compute the rate and are not torch's."""
    functions: list[object] = []
    for part in parts:
        if not issubclass(type(part), LRScheduler):
            continue
        functions += _listed(part, "lr_lambdas")
        method = inspect.getattr_static(part, "get_lr", None)
        if type(method) is FunctionType and method.__module__ != LRScheduler.__module__:
            functions.append(MethodType(method, part))
    return functions
