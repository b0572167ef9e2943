"""Records learning-rate schedulers as they are made, and their steps with the rates that they set.

A subclass may lack any of torch's attributes, or compute them. So they are read from the instance's
own dictionary, which calls none of the user's code.
"""

import dis
import functools
import inspect
import math
import numbers
from types import FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ranktrace._tracer.format.event_details import (
    SchedulerAttachedDetails,
    SchedulerDetails,
    SchedulerStepDetails,
)
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept_subclasses, remember_origin
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.attached_schedulers import note_attached_scheduler
from ranktrace._tracer.runtime.steps.optimizer_step import json_value
from ranktrace._tracer.runtime.steps.schedule_numbers import bound_numbers
from ranktrace._tracer.torch_private.training import MILESTONES, SCHEDULER_PARTS

# The attributes in which torch's schedulers state their length.
_LENGTH_ATTRIBUTES = ("T_max", "total_steps", "total_iters")
# Those in which they state after how many steps the rate first drops or restarts.
_PERIOD_ATTRIBUTES = ("step_size", "T_0")


def install(recorder: Recorder) -> None:
    """Observe the construction and the steps of every scheduler class."""
    probes = {
        "step": functools.partial(_step, recorder),
        "__init__": functools.partial(_construct, recorder),
    }
    intercept_subclasses(recorder, LRScheduler, probes)


def _construct(recorder: Recorder, scheduler: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield from remember_origin(recorder, scheduler)
    yield
    optimizer = _optimizer_of(scheduler)
    if optimizer is None:
        return
    parts = [scheduler, *_list_attribute(scheduler, SCHEDULER_PARTS)]
    details: SchedulerAttachedDetails = {
        "class": type(scheduler).__name__,
        "horizon": _horizon(scheduler),
        "period": _period(scheduler),
        "numbers": bound_numbers(_custom_functions(parts)),
        "constant": _is_constant(scheduler),
    }
    note_attached_scheduler(optimizer, details, recorder.origins.get(scheduler))


def _step(recorder: Recorder, scheduler: Any, /, *args: Any, **kwargs: Any) -> Observation:
    # The constructor steps once, and composite schedulers step their children.
    if _position(scheduler) == -1 or recorder.enclosing(Kind.SCHEDULER_STEP):
        return
    optimizer = _optimizer_of(scheduler)
    if optimizer is None:  # a wrapper: the scheduler inside it is observed instead
        return
    label = recorder.labels.of(scheduler)
    if recorder.is_first_time((Kind.SCHEDULER, label)):
        _declare_scheduler(recorder, label, scheduler)
    details: SchedulerStepDetails = {
        "optimizer": recorder.labels.of(optimizer),
        "has_argument": any(value is not None for value in (*args, *kwargs.values())),
        "horizon": _horizon(scheduler),
    }
    if isinstance(scheduler, ReduceLROnPlateau):
        metric = _finite_number(json_value(args[0] if args else kwargs.get("metrics")))
        if metric is not None:
            details["metric"] = metric
    with recorder.span(Kind.SCHEDULER_STEP, label, details) as span:
        yield
        span.outcome["position"] = _position(scheduler)
        groups = getattr(optimizer, "param_groups", ())
        span.outcome["lr"] = [json_value(group.get("lr")) for group in groups]


def _declare_scheduler(recorder: Recorder, label: str, scheduler: Any) -> None:
    parts = [scheduler, *_list_attribute(scheduler, SCHEDULER_PARTS)]
    details: SchedulerDetails = {
        "classes": [type(part).__name__ for part in parts],
        "position": _position(scheduler),
        "numbers": bound_numbers(_custom_functions(parts)),
    }
    recorder.event(Kind.SCHEDULER, label, details, stack=recorder.origins.get(scheduler))


def _optimizer_of(scheduler: Any) -> Any:
    attributes = vars(scheduler)
    if attributes.get("optimizer") is not None:
        return attributes["optimizer"]
    for value in attributes.values():
        if issubclass(type(value), Optimizer):
            return value
    return None


def _list_attribute(scheduler: Any, name: str) -> list[Any]:
    value = vars(scheduler).get(name)
    return list(value) if type(value) in (list, tuple) else []


def _finite_number(value: Any) -> float | None:
    if type(value) is int:
        return value
    if value is not None and issubclass(type(value), numbers.Real) and math.isfinite(value):
        return float(value)
    return None


def _position(scheduler: Any) -> float | None:
    return _finite_number(vars(scheduler).get("last_epoch"))


def _horizon(scheduler: Any) -> int | None:
    """Return the number of steps that a schedule was laid out for, if it says so."""
    parts = _list_attribute(scheduler, SCHEDULER_PARTS)
    milestones = _list_attribute(scheduler, MILESTONES)
    if parts and milestones and issubclass(type(parts[-1]), LRScheduler):  # SequentialLR
        start = _finite_number(milestones[-1])
        length = _horizon(parts[-1])
        return None if start is None or length is None else int(start) + length
    stated = [vars(scheduler).get(name) for name in _LENGTH_ATTRIBUTES]
    # transformers binds the length into the function of a LambdaLR.
    for function in _list_attribute(scheduler, "lr_lambdas"):
        if type(function) is functools.partial:
            stated.append(function.keywords.get("num_training_steps"))
    for value in stated:
        if length_stated := _finite_number(value):
            return round(length_stated)
    return None


def _period(scheduler: Any) -> int | None:
    stated = [vars(scheduler).get(name) for name in _PERIOD_ATTRIBUTES]
    milestones = vars(scheduler).get("milestones")
    if issubclass(type(milestones), dict):  # MultiStepLR counts them
        stated += dict.keys(milestones)
    periods = [number for number in map(_finite_number, stated) if number]
    return round(min(periods)) if periods else None


def _is_constant(scheduler: Any) -> bool:
    """Return whether a scheduler's factor is 1, or its rate functions ignore the position."""
    if any(_finite_number(vars(scheduler).get(name)) == 1 for name in ("gamma", "factor")):
        return "max_lrs" not in vars(scheduler)  # CyclicLR's `gamma` only scales its cycles
    functions = _list_attribute(scheduler, "lr_lambdas")
    return bool(functions) and all(map(_ignores_its_argument, functions))


def _ignores_its_argument(function: object) -> bool:
    if type(function) is not FunctionType or not function.__code__.co_argcount:
        return False
    name = function.__code__.co_varnames[0]
    for instruction in dis.get_instructions(function):
        operand = instruction.argval  # from Python 3.13 on, one instruction may load two variables
        if operand == name or (type(operand) is tuple and name in operand):
            return False
    return True


def _custom_functions(parts: list[Any]) -> list[object]:
    """Return the functions that compute these schedulers' rates and are not torch's."""
    functions: list[object] = []
    for part in parts:
        if not issubclass(type(part), LRScheduler):
            continue
        functions += _list_attribute(part, "lr_lambdas")
        method = inspect.getattr_static(part, "get_lr", None)
        if type(method) is FunctionType and method.__module__ != LRScheduler.__module__:
            functions.append(MethodType(method, part))
    return functions
