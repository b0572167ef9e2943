"""Hands over the calls of compiled code in the replayed step, just before the training makes them.

A call that enters DDP or FSDP cannot be made twice by one rank alone. The modules inside the
wrappers are then examined in its place, once each has its buffers and parameters.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._replay.subjects.compiled import torch_private
from ranktrace._replay.subjects.compiled.call import CompiledCall, CompiledCode, Function
from ranktrace._replay.subjects.compiled.tensor_state import Interrupted
from ranktrace._replay.subjects.compiled.torch_private import DynamoContext
from ranktrace._replay.subjects.compiled.torchscript import TorchScriptSources
from ranktrace._replay.verify.experiment import Examine, Observer, Unobserved
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

# Of one function's calls, those are examined whose number is a power of this. Micro-batches and
# the steps of a rollout repeat one computation, and each examination costs two calls or more.
_SPACING = 4


def install(recorder: Recorder, examine: Examine) -> Observer:
    """Watch `torch.compile` and TorchScript from now on."""
    return _CompiledObserver(recorder, examine)


class _CompiledObserver:
    def __init__(self, recorder: Recorder, examine: Examine) -> None:
        self._recorder = recorder
        self._examine = examine
        self._is_active = False
        self._calls: Counter[tuple[int, bool]] = Counter()  # by the code's id and the grad mode
        # For each running compiled call: where and how it was compiled, if it could not be
        # examined as a whole.
        self._running: list[tuple[Stack, DynamoContext] | None] = []
        self._scripts = TorchScriptSources(recorder)
        torch_private.wrap_compiled_functions(self._wrap)
        torch_private.watch_parallel_wrappers(_refuse_wrapper, self._on_wrapper_ready)
        self._watch_script_calls(torch.jit.ScriptModule, _call_module)
        script_function = torch_private.SCRIPT_FUNCTION_CLASS
        self._watch_script_calls(script_function, script_function.__call__)

    def begin(self) -> None:
        self._is_active = True

    def close(self) -> Unobserved:
        self._is_active = False
        return Unobserved("the step calls no compiled code")

    def _wrap(self, compiled: Function, context: DynamoContext) -> Function:
        compiled_at = current_stack()
        source = torch_private.source_of(compiled)

        def examine(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            if torch_private.is_compilation_off() or not self._is_due(compiled):
                return False
            return self._hand_over(_code(source, compiled, compiled_at, context), args, kwargs)

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or CompiledCall.running or not self._is_active:
                return compiled(*args, **kwargs)
            was_interrupted = self._recorder.guarded(examine, args, kwargs, commit=False)
            self._running.append((compiled_at, context) if was_interrupted else None)
            try:
                return compiled(*args, **kwargs)
            finally:
                self._running.pop()

        hide_from_dynamo(call, callees_too=False)
        return call

    def _on_wrapper_ready(
        self, module: torch.nn.Module, function: Function, args: Any, kwargs: Any
    ) -> None:
        def examine(compiled_at: Stack, context: DynamoContext) -> None:
            if self._is_due(module):
                compiled = torch_private.compile_callees(context, function)
                self._hand_over(_code(module, compiled, compiled_at, context), args, kwargs)

        if self._is_active and self._running and self._running[-1]:
            self._recorder.guarded(examine, *self._running[-1], commit=False)

    def _watch_script_calls(self, kind: Any, original: Function) -> None:
        def examine(script: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._is_due(script) and (code := self._scripts.code_of(script)):
                self._hand_over(code, args, kwargs)

        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and self._is_active:
                self._recorder.guarded(examine, script, args, kwargs, commit=False)
            return original(script, *args, **kwargs)

        hide_from_dynamo(call, callees_too=False)
        kind.__call__ = call

    def _is_due(self, code: object) -> bool:
        """Count a call, and return whether it is one to examine."""
        is_part_of_another = bool(self._running) and self._running[-1] is None
        if is_part_of_another or torch_private.is_inside_transform():
            return False
        key = (id(code), torch.is_grad_enabled())
        self._calls[key] += 1
        number = self._calls[key]
        while number % _SPACING == 0:
            number //= _SPACING
        return number == 1

    def _hand_over(self, code: CompiledCode, args: Any, kwargs: Any) -> bool:
        """Have a call examined, and return whether it turned out not to be repeatable."""
        thread = self._recorder.thread
        call = CompiledCall(code, args, kwargs)
        called, thread.called = thread.called, None  # or the trace would list the eager calls
        try:
            self._examine(call)
        finally:
            thread.called = called
        return call.was_interrupted


def _code(source: Any, compiled: Function, stack: Stack, context: DynamoContext) -> CompiledCode:
    stance: Callable[[str], Any] = torch.compiler.set_stance
    obstacle = ""
    if torch_private.uses_cuda_graphs(context):
        obstacle = "its CUDA graphs would overwrite the training's tensors"
    return CompiledCode(
        name=getattr(source, "__name__", type(source).__name__),
        compiler="torch.compile",
        compiled_at=stack,
        compiled=compiled,
        eager=compiled,
        as_eager=functools.partial(stance, "force_eager"),
        without_compiling=functools.partial(stance, "eager_on_recompile"),
        obstacle=obstacle,
    )


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return torch.nn.Module.__call__(module, *args, **kwargs)


def _refuse_wrapper() -> None:
    if CompiledCall.running:
        raise Interrupted("it enters DDP or FSDP, of which only the innermost modules are compared")


hide_from_dynamo(_call_module, callees_too=False)
hide_from_dynamo(_refuse_wrapper, callees_too=True)
