"""Shows the tape what is no op: modules, batches, Functions, hooks and `no_grad`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ranktrace._replay.subjects.backward.calls import ModuleCall
from ranktrace._replay.subjects.backward.record.batches import RecentBatches
from ranktrace._replay.subjects.backward.record.mode import TapeMode
from ranktrace._replay.subjects.backward.record.step_tape import StepTape
from ranktrace._replay.subjects.backward.record.storages import is_dense
from ranktrace._replay.subjects.backward.tape import Read
from ranktrace._replay.subjects.backward.torch_private import (
    intercept_function_calls,
    is_flat_parameter,
    key_of_storage,
    makes_batches,
)
from ranktrace._tracer.runtime.batches.contents import contents_of
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.training import LOADER_ITERATOR, NEXT_INDEX


class ForwardProbes:
    """Until the step begins, these only remember the latest batches."""

    def __init__(self, recorder: Recorder, mode: TapeMode) -> None:
        self.batches = RecentBatches()
        self._recorder = recorder
        self._mode = mode
        intercept(recorder, LOADER_ITERATOR, NEXT_INDEX, self._next_index, commit=False)
        intercept(recorder, LOADER_ITERATOR, "__next__", self._next_batch, commit=False)
        intercept(recorder, Module, "__call__", self._module_call, commit=False)

    def install_for_step(self) -> None:
        """Install the probes that only the step needs. Dynamo could not trace through them."""
        recorder = self._recorder
        intercept(recorder, torch.UntypedStorage, "resize_", self._resize, commit=False)
        intercept(recorder, torch.Tensor, "__setattr__", self._set_attribute, commit=False)
        for method, change in (("__enter__", 1), ("__exit__", -1)):
            count = functools.partial(self._count_no_grad, change)
            intercept(recorder, torch.no_grad, method, count, commit=False)
        intercept_function_calls(self._call_function)
        self._watch_gradient_hooks()

    def _next_index(self, iterator: object, /) -> Observation:
        self.batches.note_indices((yield), makes_batches(iterator))

    def _next_batch(self, _iterator: object, /) -> Observation:
        tape = self._mode.tape_of_thread()
        if tape is not None:
            tape.is_updating = False
        tensors = {named.name: named.tensor for named in contents_of((yield)).tensors}
        if tape is None:
            self.batches.add(tensors, None)
        else:
            tape.guard(self.batches.add, tensors, tape.taper)

    def _module_call(self, module: Module, /, *args: Any, **kwargs: Any) -> Observation:
        tape = self._mode.tape_of_thread()
        if tape is None or self._recorder.thread.in_loader:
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
            given: dict[Any, Any] = dict(enumerate(args))
            inputs = _describe(tape, contents_of(given | kwargs).tensors)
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
        if tape is None or torch.is_inference_mode_enabled():
            return apply(*args)
        if tape.is_in_backward:
            result = apply(*args)
            tape.guard(tape.watcher.watch_recomputed_function, function, args, result)
            return result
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

    def _set_attribute(self, tensor: torch.Tensor, name: str, other: Any, /) -> Observation:
        tape = self._mode.tape_of_thread() if name == "data" else None
        if tape is not None and tape.is_taping and isinstance(other, torch.Tensor):
            tape.guard(_note_new_data, tape, tensor, other)
        yield from ()

    def _count_no_grad(self, change: int, *_args: Any) -> Observation:
        if tape := self._mode.tape_of_thread():
            tape.taper.flow.no_grad_depth += change
        yield from ()

    def _watch_gradient_hooks(self) -> None:
        """A weight's hooks need no watching, since its gradient is read before them."""
        register_hook: Callable[..., Any] = torch.Tensor.register_hook

        @functools.wraps(register_hook)
        def register_watched_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
            tape = None if is_compiling() else self._mode.active_tape()
            if tape is not None and tape.is_taping and not tensor.is_leaf:
                read = tape.guard(tape.taper.reader.describe, tensor)
                if read is not None:
                    hook = tape.watcher.watched_hook(read.value, hook)
            return register_hook(tensor, hook)

        torch.Tensor.register_hook = register_watched_hook  # type: ignore[method-assign]


def _note_new_data(tape: StepTape, tensor: torch.Tensor, other: torch.Tensor) -> None:
    """After `tensor.data = other`, a tensor has its old history and the other's elements."""
    region = tape.taper.storages.find(tensor) if is_dense(tensor) else None
    if region is not None and not is_flat_parameter(tensor):
        region.value.overwritten_at = current_stack()
    read = tape.taper.reader.describe(other) if tensor.grad_fn is not None else None
    if read is not None:
        read.value.is_differentiable = True
        read.value.unseen_history = tensor.grad_fn


def _describe(tape: StepTape, tensors: list[NamedTensor]) -> dict[str, Read]:
    reads = {}
    for named in tensors:
        if read := tape.guard(tape.taper.reader.describe, named.tensor):
            reads[named.name] = read
    return reads


hide_from_dynamo(ForwardProbes._call_function, callees_too=False)
