"""Dry steps: the script's own loop runs and loads its data, with the computation left out.

A model answers after the pattern of an earlier output, backward gives zeros, and the optimizer sees
no parameter. A call that cannot be faked is made for real. This gets a replay to its snapshot with
the script's counters, schedulers and loaders where they were.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ranktrace._replay.agent.data_position import DataPosition
from ranktrace._replay.agent.fake_output import CallArguments, FakeOutput, Shapes, SizeSource
from ranktrace._replay.agent.hook_results import HookResults
from ranktrace._replay.agent.megatron_steps import patch_megatron
from ranktrace._replay.mailbox import ForwardShapes
from ranktrace._tracer.adapters import deepspeed
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer
from ranktrace._tracer.torch_private.autograd import (
    engine_arguments,
    inside_autograd_engine,
    patchable_engine,
)
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.tensors import is_inside_transform
from ranktrace._tracer.torch_private.training import MEASURE_GRADIENTS, SCALE_GRADIENTS


class _ModuleKey(NamedTuple):
    """What the recording tells forward passes apart by."""

    model: str
    module: str
    is_grad_enabled: bool
    is_training: bool


class _CallKey(NamedTuple):
    """Forward passes with the same key can stand in for each other.

    One model may sample, score and train, with other arguments and outputs each time. Sizes are no
    part of the key: they differ between ranks, which must all run a module or all leave it out.
    """

    module: _ModuleKey
    signature: Hashable
    caller: Stack


class _PlannedForward(NamedTuple):
    key: _CallKey | None  # None for a module that belongs to no known model
    arguments: CallArguments
    place: str  # as `RngMarks` names it; empty outside dry steps
    is_fake: bool = False
    fake_output: Any = None


class DrySteps:
    """Patches torch as it is made, learns from the real steps, and fakes those after `start`."""

    def __init__(
        self,
        recorder: Recorder,
        data_position: DataPosition,
        shapes: dict[str, ForwardShapes],
    ) -> None:
        self._recorder = recorder
        self._data_position = data_position
        self._shapes = shapes  # as in `SnapshotRoute`
        self._training_thread = threading.get_ident()
        self._is_dry = False
        self._is_over = False
        self._in_forward = False
        self._outputs: dict[_CallKey, FakeOutput] = {}
        self._recorded_shapes: dict[_ModuleKey, ForwardShapes] = {}  # the latest so far
        self._hook_results = HookResults(recorder)
        # Of the forward passes that the next backward differentiates:
        self._has_real_graph = False
        self._has_fake_graph = False
        self._after_backward = False
        self._sizes: dict[SizeSource, int] = {}  # of the first one's arguments
        self._trained: dict[int, torch.Tensor] = {}  # the parameters that get gradients, by id
        self._zero_gradients: dict[int, torch.Tensor] = {}  # by the id of the parameter
        self._leaf_inputs: list[weakref.ref[torch.Tensor]] = []  # of fakes, since the last backward
        self._emptied_groups: list[tuple[dict[str, Any], Any]] = []  # each with its parameters

        self._patch(Module, "__call__", self._forward)
        self._patch(torch.autograd, "backward", self._backward)
        self._patch(patchable_engine(), "run_backward", self._run_engine)
        self._patch(torch.autograd, "grad", self._autograd_grad)
        self._patch(clip_grad, MEASURE_GRADIENTS, self._measure_gradients)
        self._patch(clip_grad, SCALE_GRADIENTS, self._scale_gradients)
        if engine := getattr(sys.modules.get(deepspeed.MODULE), "DeepSpeedEngine", None):
            self._patch(engine, "backward", self._deepspeed_backward)
            self._patch(engine, "step", self._deepspeed_step)
        patch_megatron(self._patch, lambda: self._is_dry, lambda: self._is_graph_fake)
        register_optimizer_step_pre_hook(self._hide_parameters)
        register_optimizer_step_post_hook(self._restore_parameters)

    def start(self) -> None:
        """Make the coming steps dry, and keep them out of the trace."""
        if self._is_dry:
            return
        self._is_dry = True
        self._recorder.is_muted = True
        self._recorder.pauses += 1

    def stop(self) -> None:
        """Go back to real steps for good."""
        self._restore_parameters()
        if self._is_dry:
            self._recorder.pauses -= 1
        self._recorder.is_muted = False
        self._is_dry = False
        self._is_over = True
        self._outputs.clear()
        self._hook_results.clear()
        self._leaf_inputs.clear()
        # FSDP's gathered parameters are in the model only at times, and no `zero_grad` finds them.
        in_models = set(map(id, self._recorder.catalog.all_parameters().tensors))
        for key, zeros in self._zero_gradients.items():
            if key not in in_models and self._trained[key].grad is zeros:
                self._trained[key].grad = None
        self._trained.clear()
        self._zero_gradients.clear()

    def _patch(self, owner: Any, name: str, substitute: Callable[..., Any]) -> None:
        """Route a function's calls through `substitute`, which gets the original first.

        The patch is never removed, since that would make compiled code recompile.
        """
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_over or self._in_forward or is_inside_transform():
                return original(*args, **kwargs)
            return substitute(original, *args, **kwargs)

        hide_from_dynamo(wrapper, callees_too=False)
        hide_from_dynamo(substitute, callees_too=False)
        setattr(owner, name, wrapper)

    def _forward(self, original: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        is_other_thread = threading.get_ident() != self._training_thread
        if self._recorder.thread.in_loader or is_other_thread or inside_autograd_engine():
            return original(module, *args, **kwargs)
        planned = self._before_forward(module, args, kwargs)
        self._in_forward = True
        try:
            output = planned.fake_output if planned.is_fake else original(module, *args, **kwargs)
        finally:
            self._in_forward = False
        if planned.is_fake and torch.is_grad_enabled():
            for value in (*args, *kwargs.values()):
                if type(value) is torch.Tensor and value.is_leaf and value.requires_grad:
                    self._leaf_inputs.append(weakref.ref(value))
        self._after_forward(planned, output)
        return output

    def _before_forward(self, module: Module, args: Any, kwargs: Any) -> _PlannedForward:
        arguments = CallArguments(args, kwargs)
        place = self._data_position.name_forward(self._recorder.step) if self._is_dry else ""
        model, path = self._recorder.catalog.place(module)
        if model is None:
            return _PlannedForward(None, arguments, place)
        module_key = _ModuleKey(model.label, path, torch.is_grad_enabled(), module.training)
        key = _CallKey(module_key, arguments.signature(), current_stack())
        if place in self._shapes:
            self._recorded_shapes[module_key] = self._shapes[place]
        needs_graph = module_key.is_grad_enabled and self._hook_results.need_real_backward
        if not self._is_dry or needs_graph or key not in self._outputs:
            self._zero_gradients.clear()  # the activations need that memory
            return _PlannedForward(key, arguments, place)
        output = self._outputs[key].make(arguments, self._recorded_outputs(module_key, arguments))
        return _PlannedForward(key, arguments, place, is_fake=True, fake_output=output)

    def _recorded_outputs(self, key: _ModuleKey, arguments: CallArguments) -> Shapes:
        """Return the outputs' recorded shapes, unless the inputs' differ, as in generated text."""
        recorded = self._recorded_shapes.get(key)
        if recorded is None:
            return {}
        for name, shape in arguments.shapes.items():
            if recorded.inputs.get(name, shape) != shape:
                return {}
        return recorded.outputs

    def _after_forward(self, planned: _PlannedForward, output: Any) -> None:
        key = planned.key
        if key and not planned.is_fake:
            self._outputs[key] = FakeOutput(output, planned.arguments, self._outputs.get(key))
        if key and torch.is_grad_enabled():
            if self._after_backward:
                self._has_real_graph = self._has_fake_graph = self._after_backward = False
            if not self._has_real_graph and not self._has_fake_graph:
                self._sizes = planned.arguments.sizes
            self._has_real_graph |= not planned.is_fake
            self._has_fake_graph |= planned.is_fake
        self._data_position.restore_generators(planned.place)

    @property
    def _is_graph_fake(self) -> bool:
        return self._is_dry and self._has_fake_graph and not self._has_real_graph

    def _backward(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        recorder = self._recorder
        if inside_autograd_engine():  # for reentrant checkpointing
            original(*args, **kwargs)
            return
        self._after_backward = True
        if self._is_graph_fake:
            self._fill_gradients()
            self._hook_results.fake(self._sizes)
            recorder.counter.begin_backward()
            recorder.guarded(recorder.counter.end_backward, True)
            return
        with self._hook_results.watch(self._sizes):
            original(*args, **kwargs)
        self._note_trained([each.tensor for each in recorder.catalog.all_parameters()])
        if self._is_dry and self._has_fake_graph:  # it has reached only the modules that ran
            self._fill_gradients()

    def _fill_gradients(self) -> None:
        while self._leaf_inputs:  # a chunked loss reads the gradient of each chunk
            leaf = self._leaf_inputs.pop()()
            if leaf is not None and leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
        for key, parameter in self._trained.items():
            if parameter.grad is None and parameter.requires_grad:
                if key not in self._zero_gradients:
                    self._zero_gradients[key] = torch.zeros_like(parameter)
                parameter.grad = self._zero_gradients[key]

    def _run_engine(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A direct call of the engine that writes `.grad` is a backward pass like any other."""
        is_direct = self._recorder.backward is None and not inside_autograd_engine()
        if is_direct and engine_arguments(*args, **kwargs).writes_grad:
            return self._backward(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _deepspeed_backward(
        self, original: Any, engine: Any, /, loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_graph_fake:
            return original(engine, loss, *args, **kwargs)
        self._after_backward = True
        return loss

    def _deepspeed_step(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Let DeepSpeed's counters and scheduler go on, but not ZeRO, which has no gradients."""
        if not self._is_graph_fake:
            return original(engine, *args, **kwargs)
        attributes = vars(engine.optimizer)
        own_step = attributes.get("step")
        attributes["step"] = lambda: None
        try:
            return original(engine, *args, **kwargs)
        finally:
            del attributes["step"]
            if own_step is not None:
                attributes["step"] = own_step

    def _autograd_grad(
        self, original: Any, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (self._is_dry and self._has_fake_graph):
            return original(outputs, inputs, *args, **kwargs)
        wanted = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        has_graph = bool(kwargs.get("create_graph"))
        return tuple(torch.zeros_like(each).requires_grad_(has_graph).clone() for each in wanted)

    def _measure_gradients(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """For clipping. The smallest gradient alone gives a norm of the right type, and quickly."""
        if self._is_dry and isinstance(tensors, list) and tensors:
            tensors = [min(tensors, key=torch.numel)]
        return original(tensors, *args, **kwargs)

    def _scale_gradients(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._is_dry:
            original(*args, **kwargs)

    def _note_trained(self, parameters: list[torch.Tensor]) -> None:
        self._trained |= {id(p): p for p in parameters if p.is_leaf and p.grad is not None}

    def _hide_parameters(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if self._is_over or is_wrapper_optimizer(optimizer):
            return
        for group in optimizer.param_groups:
            if self._is_dry:
                self._emptied_groups.append((group, group["params"]))
                group["params"] = []
            else:
                self._note_trained(group["params"])

    def _restore_parameters(self, *_hook_arguments: Any) -> None:
        while self._emptied_groups:
            group, parameters = self._emptied_groups.pop()
            group["params"] = parameters


hide_from_dynamo(DrySteps._before_forward, callees_too=True)
hide_from_dynamo(DrySteps._after_forward, callees_too=True)
