"""The level `module`: records each submodule's inputs and outputs, and later their gradients."""

from typing import Any

import torch
from torch.nn import Module

from ranktrace._tracer.format.event_details import ModuleDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.patching import Observation, guarded_hook
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in


def observe_submodule(
    recorder: Recorder, module: Module, /, *args: Any, **kwargs: Any
) -> Observation:
    """Observe a module's call inside a forward pass, if `--match` chooses its path."""
    catalog, thread = recorder.catalog, recorder.thread
    model, path = catalog.known_place(catalog.unwrap(module))
    outer_path = thread.module
    if model is None:  # made on the spot, or kept outside the model
        path = f"{outer_path}.<{type(module).__name__}>".removeprefix(".")
    if path == outer_path:  # a wrapper, or the module inside one
        return
    thread.module = path
    recorder.submodules_seen.add(path)
    try:
        if recorder.settings.matches(path):
            details: ModuleDetails = {
                "class": type(module).__name__,
                "model": model.label if model else "",
            }
            inputs = tensors_in({**dict(enumerate(args)), **kwargs})
            yield from _record_call(recorder, path, details, inputs)
        else:
            yield
    finally:
        thread.module = outer_path


def _record_call(
    recorder: Recorder, path: str, details: ModuleDetails, inputs: list[NamedTensor]
) -> Observation:
    # The span is no parent of other events, so that a trace stays whole when this level is dropped.
    span = recorder.span(Kind.MODULE, path, details)
    recorder.log.commit()  # so that a crash in the module shows
    span.read(Role.INNER_INPUT, inputs)
    watcher = _GradientWatcher(recorder, span, details)
    # An input may be changed in place, so it is hooked now. A leaf has its node only afterwards.
    leaves = [named for named in inputs if named.tensor.is_leaf]
    non_leaves = [named for named in inputs if not named.tensor.is_leaf]
    watcher.watch(Role.INNER_INPUT_GRADIENT, non_leaves)
    try:
        outputs = tensors_in((yield))
    except GeneratorExit:
        span.note_exception()
        raise
    else:
        span.read(Role.INNER_OUTPUT, outputs)
        watcher.watch(Role.INNER_INPUT_GRADIENT, leaves)
        watcher.watch(Role.INNER_OUTPUT_GRADIENT, outputs)
    finally:
        span.end()


class _GradientWatcher:
    """Records the gradients of one module call, as `module_backward` events.

    It hooks the graph's nodes, which leaves no mark on a tensor and keeps none alive.
    """

    def __init__(self, recorder: Recorder, forward: Span, details: ModuleDetails) -> None:
        self._recorder = recorder
        self._forward = forward
        self._details = details

    def watch(self, role: Role, tensors: list[NamedTensor]) -> None:
        if not torch.is_grad_enabled():
            return
        for named in tensors:
            tensor = named.tensor
            if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
                node = tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node
                node.register_prehook(self._hook(role, named.name, tensor.output_nr))

    def _hook(self, role: Role, name: str, output: int) -> Any:
        def read(gradients: tuple[torch.Tensor | None, ...]) -> None:
            gradient = gradients[output]
            if gradient is None:
                return
            recorder, forward = self._recorder, self._forward
            event = recorder.event(
                Kind.MODULE_BACKWARD,
                forward.subject,
                self._details,
                stack=forward.stack,
                link=forward.seq,
            )
            if role is Role.INNER_OUTPUT_GRADIENT:  # the module's backward begins, and may crash
                recorder.log.commit()
            recorder.read(event, role, [NamedTensor(name, gradient)])

        return guarded_hook(self._recorder, read, commit=False)
