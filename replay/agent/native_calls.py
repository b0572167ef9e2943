"""Tells the NaN watcher of calls that may compute outside the dispatcher.

These are launches of Triton kernels, and the forward and backward of custom autograd Functions,
from which flash-attn, TransformerEngine and most extensions call their kernels.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from dataclasses import replace
from traceback import walk_stack
from types import ModuleType
from typing import Any

from torch.autograd.function import BackwardCFunction

from ranktrace._replay.subjects.backward.torch_private import intercept_function_calls, node_among
from ranktrace._replay.watchers.nan_origin import NanOriginWatcher
from ranktrace._replay.watchers.records import ObservedOp
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.patching import Observation, intercept, observed
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack, stack_from
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import tensors_in

_FORWARD_PLACE = "ranktrace.forward_place"  # a key of an autograd node's metadata
# The classes whose `run` launches a kernel, by their modules.
_TRITON_LAUNCHERS = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
}


class NativeCallObserver:
    """Observes from when it is made, for as long as the watcher is among the recorder's."""

    def __init__(self, recorder: Recorder, watcher: NanOriginWatcher) -> None:
        self._recorder = recorder
        self._watcher = watcher
        intercept_function_calls(self._apply)
        intercept(recorder, BackwardCFunction, "apply", self._backward)
        for module, class_name in _TRITON_LAUNCHERS.items():
            when_imported(module, functools.partial(self._patch_triton, class_name))

    def _patch_triton(self, class_name: str, module: ModuleType) -> None:
        intercept(self._recorder, getattr(module, class_name), "run", self._launch)

    def _apply(self, function: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if any(map(callable, args)):  # it runs the program's code, as a checkpoint does
            return apply(*args)
        return observed(self._recorder, apply, functools.partial(self._forward, function))(*args)

    def _forward(self, function: type, /, *args: Any) -> Observation:
        module = self._recorder.thread.module
        place = ObservedOp(op=f"{function.__name__}.forward", module=module, stack=current_stack())
        result = yield from self._observe(place, args)
        node = node_among([named.tensor for named in tensors_in(result)], function)
        if node is not None:
            node.metadata[_FORWARD_PLACE] = place

    def _backward(self, node: Any, /, *gradients: Any) -> Observation:
        if forward := node.metadata.get(_FORWARD_PLACE):
            name = forward.op.removesuffix("forward") + "backward"
            yield from self._observe(replace(forward, op=name, node=node.name()), gradients)

    def _launch(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Observation:
        place = self._watcher.native_place
        if place is None or not place.node:  # in backward, the forward line is shown, as for ops
            place = ObservedOp(module=self._recorder.thread.module, stack=_stack_of_launch())
        yield from self._observe(replace(place, op=kernel.fn.__name__), [args, kwargs])

    def _observe(self, place: ObservedOp, arguments: Any) -> Generator[None, Any, Any]:
        """Wait for the call, and return its result."""
        if self._watcher not in self._recorder.hooks.op_watchers or self._recorder.thread.in_loader:
            return (yield)
        self._watcher.begin_native(place, arguments)
        try:
            result = yield
        except GeneratorExit:
            self._watcher.abandon_native()
            raise
        self._watcher.end_native(result)
        return result


def _stack_of_launch() -> Stack:
    """Return the stack from the line that launches a kernel, without Triton's own frames."""
    for frame, _ in walk_stack(inspect.currentframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("ranktrace", "triton"):
            return stack_from(frame)
    return ()
