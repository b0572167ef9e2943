"""Puts probes around torch's functions.

A probe is a generator that takes the call's arguments. What it does before its `yield` happens
before the call, and the `yield` gives it the result. If the call raises, the generator is closed
there; if it returns without yielding, the call is not observed further. A probe cannot change
the call, and its own exceptions never reach the caller.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any

from torch.compiler import is_compiling

from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import hide_from_dynamo

Observation = Generator[None, Any, None]
Probe = Callable[..., Observation]

_MARK = "_ranktrace_observed"


def observed(
    recorder: Recorder, function: Callable[..., Any], probe: Probe, *, commit: bool = True
) -> Callable[..., Any]:
    """`Recorder.guarded` explains `settle`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        observation = recorder.guarded(_begin, probe, args, kwargs, commit=commit)
        if observation is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            recorder.thread.raised = type(error).__name__
            recorder.guarded(observation.close)
            raise
        recorder.guarded(_finish, observation, result, commit=commit)
        return result

    hide_from_dynamo(wrapper, callees_too=False)
    setattr(wrapper, _MARK, True)
    return wrapper


def intercept(
    recorder: Recorder, owner: object, name: str, probe: Probe, *, commit: bool = True
) -> None:
    """Observe a method of a class or a function of a module."""
    setattr(owner, name, observed(recorder, getattr(owner, name), probe, commit=commit))


def intercept_outermost(recorder: Recorder, owner: object, name: str, probe: Probe) -> None:
    """For a method that calls itself on every submodule: those calls cost almost nothing."""
    plain = getattr(owner, name)
    outermost, state = observed(recorder, plain, probe), threading.local()

    @functools.wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or getattr(state, "inside", False):
            return plain(*args, **kwargs)
        state.inside = True
        try:
            return outermost(*args, **kwargs)
        finally:
            state.inside = False

    hide_from_dynamo(wrapper, callees_too=False)
    setattr(owner, name, wrapper)


def remember_origins(recorder: Recorder, *classes: type) -> None:
    """Note the line that constructs each object, for the event that later introduces it."""
    for each in classes:
        intercept(recorder, each, "__init__", functools.partial(remember_origin, recorder))


def remember_origin(
    recorder: Recorder, thing: object, /, *_args: Any, **_kwargs: Any
) -> Observation:
    if recorder.origins.get(thing) is None:
        # A subclass's own constructor says less than the line that calls it.
        frames = current_stack()
        recorder.origins[thing] = tuple(f for f in frames if f[2] != "__init__") or frames
    yield from ()


def intercept_subclasses(recorder: Recorder, base: type, probes: dict[str, Probe]) -> None:
    """Observe methods of `base`, and every override of them, also in classes yet to be defined."""

    def patch(cls: type[object]) -> None:
        for name, probe in probes.items():
            method = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(method) and not hasattr(method, _MARK):
                intercept(recorder, cls, name, probe)
        for subclass in cls.__subclasses__():
            patch(subclass)

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        if earlier:
            earlier.__func__(cls, **kwargs)
        else:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        patch(cls)

    earlier = vars(base).get("__init_subclass__")
    patch(base)
    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment,method-assign]


def callback(
    recorder: Recorder, work: Callable[..., object], *, commit: bool = True
) -> Callable[..., None]:
    """Make `work` safe to hand to torch as a hook."""

    def hook(*args: Any) -> None:
        if not is_compiling():
            recorder.guarded(work, *args, commit=commit)

    hide_from_dynamo(hook, callees_too=True)
    return hook


def _begin(probe: Probe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Observation | None:
    observation = probe(*args, **kwargs)
    for _ in observation:
        return observation
    return None


def _finish(observation: Observation, result: Any) -> None:
    try:
        observation.send(result)
    except StopIteration:
        return
    raise AssertionError("a probe yields once")
