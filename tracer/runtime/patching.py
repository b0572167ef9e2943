"""Puts probes around torch's functions.

A probe is a generator function that takes the arguments of the call that it observes:

    def _clip(parameters, max_norm):
        ...              # runs before the call
        result = yield
        ...              # runs after the call

If the call raises, the generator is closed at its `yield`. A probe that returns without yielding
does not observe the call further; one that never needs to ends with `yield from ()`, which only
makes it a generator. A probe cannot change the call, and its exceptions never reach the caller.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Generator, Mapping
from typing import Any

from torch.compiler import is_compiling

from ranktrace._tracer.runtime.process.stacks import construction_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

Observation = Generator[None, Any, None]  # a running probe
Probe = Callable[..., Observation]

_OBSERVED_FLAG = "_ranktrace_observed"


def observed(
    recorder: Recorder, function: Callable[..., Any], probe: Probe, *, commit: bool = True
) -> Callable[..., Any]:
    """Return `function` with `probe` around it. `Recorder.guarded` explains `commit`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        observation = recorder.guarded(_run_to_yield, probe, args, kwargs, commit=commit)
        if observation is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            recorder.thread.raised = type(error).__name__
            recorder.guarded(observation.close)
            raise
        recorder.guarded(_run_to_end, observation, result, commit=commit)
        return result

    hide_from_dynamo(wrapper, callees_too=False)
    setattr(wrapper, _OBSERVED_FLAG, True)
    return wrapper


def intercept(
    recorder: Recorder, owner: object, name: str, probe: Probe, *, commit: bool = True
) -> None:
    """Put a probe around a method of a class, or a function of a module."""
    setattr(owner, name, observed(recorder, getattr(owner, name), probe, commit=commit))


def intercept_outermost(recorder: Recorder, owner: object, name: str, probe: Probe) -> None:
    """Observe only the outermost call of a method that calls itself on every submodule."""
    original = getattr(owner, name)
    outermost = observed(recorder, original, probe)
    state = threading.local()

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or getattr(state, "inside", False):
            return original(*args, **kwargs)
        state.inside = True
        try:
            return outermost(*args, **kwargs)
        finally:
            state.inside = False

    hide_from_dynamo(wrapper, callees_too=False)
    setattr(owner, name, wrapper)


def intercept_subclasses(recorder: Recorder, base: type, probes: Mapping[str, Probe]) -> None:
    """Observe methods of `base` and every override of them, also in classes yet to be defined."""
    original_init_subclass = vars(base).get("__init_subclass__")

    def patch(cls: type[object]) -> None:
        for name, probe in probes.items():
            method = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(method) and not hasattr(method, _OBSERVED_FLAG):
                intercept(recorder, cls, name, probe)
        for subclass in cls.__subclasses__():
            patch(subclass)

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        if original_init_subclass:
            original_init_subclass.__func__(cls, **kwargs)
        else:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        patch(cls)

    patch(base)
    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment,method-assign]


def guarded_hook(
    recorder: Recorder, work: Callable[..., object], *, commit: bool = True
) -> Callable[..., None]:
    """Return a hook for torch that runs `work` under the recorder's guard and changes nothing."""

    def hook(*args: Any) -> None:
        if not is_compiling():
            recorder.guarded(work, *args, commit=commit)

    hide_from_dynamo(hook, callees_too=True)
    return hook


class TemporaryPatch:
    """Replaces an attribute of a class or module for a while, where a lasting probe costs too much.

    `replace` is given what the attribute is, and returns what it is to be.
    """

    def __init__(self, owner: object, name: str, replace: Callable[[Any], Any]) -> None:
        self._owner = owner
        self._name = name
        self._replace = replace
        self._replacement: Any = None
        self._own_value: Any = None  # None if the owner inherits the attribute

    def apply(self) -> None:
        """Put the replacement in place, unless it is."""
        if self._replacement is None:
            self._own_value = vars(self._owner).get(self._name)
            self._replacement = self._replace(getattr(self._owner, self._name))
            setattr(self._owner, self._name, self._replacement)

    def undo(self) -> None:
        """Take the replacement out, unless another library has since put its own over it."""
        if self._replacement is None or vars(self._owner).get(self._name) is not self._replacement:
            return
        self._replacement = None
        if self._own_value is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own_value)


def remember_origins(recorder: Recorder, *classes: type) -> None:
    """Fill `recorder.origins` with the line that constructs each instance of these classes."""
    for cls in classes:
        intercept(recorder, cls, "__init__", functools.partial(remember_origin, recorder))


def remember_origin(
    recorder: Recorder, instance: object, /, *_args: Any, **_kwargs: Any
) -> Observation:
    """Note which line constructs an object. This is a probe for `__init__`."""
    if recorder.origins.get(instance) is None:
        recorder.origins[instance] = construction_stack()
    yield from ()


def _run_to_yield(
    probe: Probe, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Observation | None:
    """Start a probe, and return it if it waits at a `yield` for the call's result."""
    observation = probe(*args, **kwargs)
    for _ in observation:  # cheaper than `next`, which would raise if the probe returns
        return observation
    return None


def _run_to_end(observation: Observation, result: Any) -> None:
    try:
        observation.send(result)
    except StopIteration:
        return
    raise AssertionError("a probe yields once")
