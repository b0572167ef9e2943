"""The level `module`: each submodule's inputs and outputs, and later their gradients."""

from typing import Any

import torch
from torch.nn import Module

from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.patching import Observation, callback
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in


def observe_submodule(
    recorder: Recorder, module: Module, /, *args: Any, **kwargs: Any
) -> Observation:
    catalog, thread = recorder.catalog, recorder.thread
    model, path = catalog.known_place(catalog.unwrap(module))
    outer = thread.module
    if model is None:  # made on the spot, or kept outside the model
        path = f"{outer}.<{type(module).__name__}>".removeprefix(".")
    if path == outer:  # a wrapper, or the module inside one
        return
    thread.module = path
    recorder.submodules_seen.add(path)
    try:
        if recorder.settings.matches(path):
            details = {"class": type(module).__name__, "model": model.label if model else ""}
            inputs = tensors_in({**dict(enumerate(args)), **kwargs})
            yield from _observe(recorder, path, details, inputs)
        else:
            yield
    finally:
        thread.module = outer


def _observe(
    recorder: Recorder, path: str, details: dict[str, Any], inputs: list[NamedTensor]
) -> Observation:
    # It is no parent of other events, so that a trace stays whole when this level is dropped.
    span = recorder.span(Kind.MODULE, path, details)
    recorder.log.commit()  # so that a crash in it shows
    span.read(Role.INNER_INPUT, inputs)
    watcher = _GradientWatcher(recorder, path, details, span.seq, span.stack)
    # An input may be changed in place, so look before. A leaf has its node only afterwards.
    leaves = [named for named in inputs if named.tensor.is_leaf]
    watcher.watch(Role.INNER_INPUT_GRADIENT, [n for n in inputs if not n.tensor.is_leaf])
    try:
        outputs = tensors_in((yield))
    except GeneratorExit:
        span.outcome["raised"] = recorder.thread.raised
        raise
    else:
        span.read(Role.INNER_OUTPUT, outputs)
        watcher.watch(Role.INNER_INPUT_GRADIENT, leaves)
        watcher.watch(Role.INNER_OUTPUT_GRADIENT, outputs)
    finally:
        span.end()


class _GradientWatcher:
    """Hooks the graph's nodes, which leaves no mark on a tensor and keeps none alive."""

    def __init__(
        self, recorder: Recorder, path: str, details: dict[str, Any], forward: int, stack: Any
    ) -> None:
        self._recorder, self._path, self._details = recorder, path, details
        self._forward, self._stack = forward, stack

    def watch(self, role: Role, tensors: list[NamedTensor]) -> None:
        for name, tensor, *_ in tensors if torch.is_grad_enabled() else ():
            if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
                node = tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node
                node.register_prehook(self._hook(role, name, tensor.output_nr))

    def _hook(self, role: Role, name: str, output: int) -> Any:
        def read(gradients: tuple[torch.Tensor | None, ...]) -> None:
            recorder = self._recorder
            if (gradient := gradients[output]) is not None:
                event = recorder.event(
                    Kind.MODULE_BACKWARD,
                    self._path,
                    self._details,
                    stack=self._stack,
                    link=self._forward,
                )
                if role is Role.INNER_OUTPUT_GRADIENT:  # its backward begins
                    recorder.log.commit()
                recorder.read(event, role, [NamedTensor(name, gradient)])

        return callback(self._recorder, read, commit=False)
