"""Puts probes around torch, and hands over each distinct backward pass of the step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ranktrace._replay.subjects.backward.assembly import assemble
from ranktrace._replay.subjects.backward.batches import RecentBatches
from ranktrace._replay.subjects.backward.calls import ModuleCall
from ranktrace._replay.subjects.backward.mode import TapeMode
from ranktrace._replay.subjects.backward.rerunnable import tensors_among
from ranktrace._replay.subjects.backward.step_tape import StepTape
from ranktrace._replay.subjects.backward.tape import Read
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.backward.torch_private import (
    are_transforms_active,
    intercept_function_calls,
    key_of_storage,
    makes_batches,
    runs_compiled_code,
)
from ranktrace._replay.verify.experiment import CannotRun, Examine, Observer
from ranktrace._tracer.runtime.batches.contents import contents_of
from ranktrace._tracer.runtime.levels.same_formulas import keep_formulas
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dispatcher import has_dispatch_mode, set_lowest_dispatch_mode
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.training import LOADER_ITERATOR, NEXT_INDEX

_COMPILED = "compiled code does not show its ops"


def install(recorder: Recorder, examine: Examine) -> Observer:
    """Install the probes. Until the step begins, they only remember the latest batches."""
    return _BackwardObserver(recorder, examine)


class _BackwardObserver:
    def __init__(self, recorder: Recorder, examine: Examine) -> None:
        self._recorder = recorder
        self._examine = examine
        self._mode = TapeMode(recorder)
        self._batches = RecentBatches()
        self._examined: set[Stack] = set()
        self._reason = "the step has no backward pass"
        intercept(recorder, LOADER_ITERATOR, NEXT_INDEX, self._next_index, commit=False)
        intercept(recorder, LOADER_ITERATOR, "__next__", self._next_batch, commit=False)
        intercept(recorder, Module, "__call__", self._module_call, commit=False)
        intercept(recorder, torch.autograd, "backward", self._backward, commit=False)
        intercept(recorder, torch.autograd, "grad", self._grad, commit=False)
        recorder.hooks.before_batch_or_forward.append(self._switch_mode)

    def begin(self) -> None:
        if runs_compiled_code():
            self._reason = _COMPILED
            return
        tape = StepTape(self._recorder)
        tape.guard(self._batches.put_on_tape, tape.taper)
        self._mode.attach(tape)
        self._install_step_probes()
        keep_formulas(self._mode)
        self._switch_mode()

    def close(self) -> str:
        tape, self._mode.tape = self._mode.tape, None
        self._switch_mode()
        return tape.failure if tape and tape.failure else self._reason

    def _switch_mode(self) -> None:
        is_wanted = self._mode.tape is not None
        # Leaving inference mode, or a backward, restores the modes that the thread had before.
        can_switch = not torch.is_inference_mode_enabled() and not inside_autograd_engine()
        if can_switch and is_wanted != has_dispatch_mode(self._mode):
            set_lowest_dispatch_mode(self._mode, is_wanted)

    def _install_step_probes(self) -> None:
        recorder = self._recorder
        intercept(recorder, torch.UntypedStorage, "resize_", self._resize, commit=False)
        intercept(recorder, torch.no_grad, "__enter__", self._no_grad(+1), commit=False)
        intercept(recorder, torch.no_grad, "__exit__", self._no_grad(-1), commit=False)
        intercept_function_calls(self._call_function)
        register_hook = torch.Tensor.register_hook

        @functools.wraps(register_hook)
        def register_watched_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
            tape = None if is_compiling() else self._mode.active_tape()
            if tape is not None and tape.is_taping and not tensor.is_leaf:
                read = tape.guard(tape.taper.describe, tensor)
                if read is not None:
                    hook = tape.watcher.watched_hook(read.value, hook)
            return register_hook(tensor, hook)  # type: ignore[no-untyped-call]

        torch.Tensor.register_hook = register_watched_hook  # type: ignore[method-assign,assignment]

    # The forward pass

    def _next_index(self, iterator: object, /) -> Observation:
        self._batches.note_indices((yield), makes_batches(iterator))

    def _next_batch(self, _iterator: object, /) -> Observation:
        tape = self._mode.tape_of_thread()
        if tape is not None:
            tape.is_updating = False
        tensors = {named.name: named.tensor for named in contents_of((yield)).tensors}
        if tape is None:
            self._batches.add(tensors, None)
        else:
            tape.guard(self._batches.add, tensors, tape.taper)

    def _module_call(self, module: Module, /, *args: Any, **kwargs: Any) -> Observation:
        tape = self._mode.tape_of_thread()
        if tape is None or tape.is_in_backward or self._recorder.thread.in_loader:
            return
        tape.is_updating = False
        taper = tape.taper
        is_outermost = taper.modules.depth == 0 and tape.is_taping
        if is_outermost:
            self._recorder.catalog.place(module)  # so that the paths are known in the first step
        taper.modules.enter(module)
        try:
            if not is_outermost:
                yield
                return
            inputs = _describe(tape, contents_of({**dict(enumerate(args)), **kwargs}).tensors)
            unwrapped = self._recorder.catalog.unwrap(module)
            call = ModuleCall(unwrapped, taper.modules.path, current_stack(), inputs)
            first_op = taper.op_count
            call.outputs = _describe(tape, tensors_in((yield)))
            call.op_numbers = range(first_op, taper.op_count)
            tape.module_calls.append(call)
        finally:
            taper.modules.leave()

    def _call_function(self, function: type, apply: Callable[..., Any], args: Any) -> Any:
        tape = None if is_compiling() else self._mode.active_tape()
        if tape is None or tape.is_in_backward or torch.is_inference_mode_enabled():
            return apply(*args)
        tape.is_updating = False
        tape.guard(tape.functions.begin, function, apply, args)
        result = None
        try:
            result = apply(*args)
        finally:
            tape.guard(tape.functions.end, args, result)
        return result

    def _resize(self, storage: torch.UntypedStorage, /, _size: int) -> Observation:
        if tape := self._mode.tape_of_thread():
            tape.guard(tape.taper.storages.end_storage, key_of_storage(storage))
        yield from ()

    def _no_grad(self, change: int) -> Callable[..., Observation]:
        def count(*_args: Any) -> Observation:
            if tape := self._mode.tape_of_thread():
                tape.taper.flow.no_grad_depth += change
            yield from ()

        return count

    # The backward pass

    def _backward(
        self,
        tensors: Any = None,
        grad_tensors: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
    ) -> Observation:
        yield from self._observe_pass(tensors, grad_tensors, inputs)

    def _grad(
        self,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        *_args: Any,
        **_kwargs: Any,
    ) -> Observation:
        """With `create_graph` the gradient is a part of a later loss, so its ops are taped."""
        if are_transforms_active():
            self._reason = "the gradients come from torch.func, whose tensors hide what is trained"
        elif not create_graph or inside_autograd_engine():
            yield from self._observe_pass(outputs, grad_outputs, inputs)

    def _observe_pass(self, roots: Any, seeds: Any, inputs: Any) -> Observation:
        tape = self._mode.tape_of_thread()
        if tape is None or tape.functions.is_inside:
            return
        if tape.is_in_backward or inside_autograd_engine():
            tape.watcher.note_nested_backward()
            return
        backward = tape.guard(self._begin_pass, tape, roots, seeds, inputs)
        tape.is_in_backward = True
        try:
            yield
        finally:
            tape.is_in_backward = False
            tape.watcher.end()
        tape.expect_update(backward.real.asked_for if backward else [])
        if backward is not None and not tape.failure:
            self._examined.add(backward.stack)
            self._examine(backward)

    def _begin_pass(
        self, tape: StepTape, roots: Any, seeds: Any, inputs: Any
    ) -> TapedBackward | None:
        if current_stack() in self._examined:
            return None
        if runs_compiled_code():
            self._reason = _COMPILED
            return None
        seeds = list(seeds) if isinstance(seeds, list | tuple) else [seeds]
        leaves = [named.tensor for named in tensors_in(inputs, most=1 << 20)]
        try:
            backward = assemble(tape, self._batches, tensors_among([roots]), seeds, leaves)
        except CannotRun as obstacle:
            self._reason = str(obstacle)
            return None
        if leaves and not backward.real.asked_for:  # as for an adversarial example
            return None
        return backward


def _describe(tape: StepTape, tensors: list[NamedTensor]) -> dict[str, Read]:
    reads = {}
    for named in tensors:
        if read := tape.guard(tape.taper.describe, named.tensor):
            reads[named.name] = read
    return reads


hide_from_dynamo(_BackwardObserver._call_function, callees_too=False)
