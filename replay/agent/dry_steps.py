"""Dry steps: the script's own loop runs and loads its data, with the computation left out.

A model answers with a copy of an earlier output, backward gives zeros, and the optimizer sees no
parameter. A call that cannot be imitated is made for real.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ranktrace._replay.agent.data_position import Steering
from ranktrace._replay.agent.imitation import Imitation
from ranktrace._tracer.adapters import deepspeed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer
from ranktrace._tracer.torch_private.tensors import (
    MEASURE_GRADIENTS,
    SCALE_GRADIENTS,
    hide_from_dynamo,
    inside_autograd_engine,
)


class DrySteps:
    def __init__(
        self, recorder: Recorder, steering: Steering, shapes: dict[str, dict[str, list[int]]]
    ) -> None:
        self._recorder, self._steering, self._shapes = recorder, steering, shapes
        self._thread = threading.get_ident()
        self._is_dry = self._is_over = self._in_forward = False
        self._outputs: dict[tuple[str, str, bool, bool], Imitation] = {}
        self._graphs: set[bool] = set()  # of the latest forwards: whether they were real
        self._after_backward = False
        self._trained: dict[int, torch.Tensor] = {}
        self._zeros: dict[int, torch.Tensor] = {}
        self._hidden: list[tuple[dict[str, Any], Any]] = []
        self._replace(Module, "__call__", self._forward)
        self._replace(torch.autograd, "backward", self._backward)
        self._replace(torch.autograd, "grad", self._grad)
        self._replace(clip_grad, MEASURE_GRADIENTS, self._measure)
        self._replace(clip_grad, SCALE_GRADIENTS, self._scale)
        if engine := getattr(sys.modules.get(deepspeed.MODULE), "DeepSpeedEngine", None):
            self._replace(engine, "backward", self._engine_backward)
            self._replace(engine, "step", self._engine_step)
        register_optimizer_step_pre_hook(self._hide_parameters)
        register_optimizer_step_post_hook(self._show_parameters)

    def start(self) -> None:
        if not self._is_dry:
            self._is_dry = self._recorder.is_muted = True
            self._recorder.pauses += 1

    def stop(self) -> None:
        self._show_parameters()
        self._recorder.pauses -= self._is_dry
        self._is_dry = self._recorder.is_muted = False
        self._is_over = True
        self._outputs, self._trained, self._zeros = {}, {}, {}

    def _replace(self, owner: Any, name: str, substitute: Callable[..., Any]) -> None:
        """For good, since putting the original back would make compiled code recompile."""
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_over or self._in_forward:
                return plain(*args, **kwargs)
            return substitute(plain, *args, **kwargs)

        hide_from_dynamo(wrapper, callees_too=False)
        hide_from_dynamo(substitute, callees_too=False)
        setattr(owner, name, wrapper)

    def _forward(self, plain: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        is_aside = self._recorder.thread.in_loader or threading.get_ident() != self._thread
        if is_aside or inside_autograd_engine():
            return plain(module, *args, **kwargs)
        key, place, imitation = self._look_up(module)
        self._in_forward = True
        try:
            output = imitation.make() if imitation else plain(module, *args, **kwargs)
        finally:
            self._in_forward = False
        self._learn(key, place, output, is_real=imitation is None)
        return output

    def _look_up(self, module: Module) -> tuple[Any, str, Imitation | None]:
        model, path = self._recorder.catalog.place(module)
        key = model and (model.label, path, torch.is_grad_enabled(), module.training)
        if not self._is_dry:
            return key, "", None
        place = self._steering.name_forward(self._recorder.step)
        if (imitation := key and self._outputs.get(key)) and place in self._shapes:
            imitation.reshape(self._shapes[place])
        return key, place, imitation or None

    def _learn(self, key: Any, place: str, output: Any, *, is_real: bool) -> None:
        if key and is_real:
            self._outputs[key] = Imitation(output)
        if key and torch.is_grad_enabled():
            self._graphs = {is_real} | (set() if self._after_backward else self._graphs)
            self._after_backward = False
        self._steering.force(place)

    @property
    def _is_graph_imitated(self) -> bool:
        return self._is_dry and self._graphs == {False}

    def _backward(self, plain: Any, /, *args: Any, **kwargs: Any) -> None:
        self._after_backward = True
        if not self._is_graph_imitated:
            plain(*args, **kwargs)
            self._note_trained([each.tensor for each in self._recorder.catalog.all_parameters()])
            return
        for key, parameter in self._trained.items():
            if parameter.grad is None and parameter.requires_grad:
                if key not in self._zeros:
                    self._zeros[key] = torch.zeros_like(parameter)
                parameter.grad = self._zeros[key]
        self._recorder.counter.begin_backward()
        self._recorder.guarded(self._recorder.counter.end_backward, True)

    def _engine_backward(self, plain: Any, engine: Any, /, loss: Any, *args: Any, **kw: Any) -> Any:
        if not self._is_graph_imitated:
            return plain(engine, loss, *args, **kw)
        self._after_backward = True
        return loss

    def _engine_step(self, plain: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's counters and scheduler go on, but ZeRO would miss its gradients."""
        if not self._is_graph_imitated:
            return plain(engine, *args, **kwargs)
        attributes = vars(engine.optimizer)
        own = {name: attributes[name] for name in ("step",) if name in attributes}
        attributes["step"] = lambda: None
        try:
            return plain(engine, *args, **kwargs)
        finally:
            del attributes["step"]
            attributes.update(own)

    def _grad(self, plain: Any, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_graph_imitated:
            return plain(outputs, inputs, *args, **kwargs)
        wanted = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        has_graph = bool(kwargs.get("create_graph"))
        return tuple(torch.zeros_like(each).requires_grad_(has_graph).clone() for each in wanted)

    def _measure(self, plain: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_list = self._is_dry and isinstance(tensors, list)
        return plain(sorted(tensors, key=torch.numel)[:1] if is_list else tensors, *args, **kwargs)

    def _scale(self, plain: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._is_dry:
            plain(*args, **kwargs)

    def _note_trained(self, parameters: list[torch.Tensor]) -> None:
        self._trained |= {id(p): p for p in parameters if p.is_leaf and p.grad is not None}

    def _hide_parameters(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if self._is_over or is_wrapper_optimizer(optimizer):
            return
        for group in optimizer.param_groups:
            if self._is_dry:
                self._hidden.append((group, group["params"]))
                group["params"] = []
            else:
                self._note_trained(group["params"])

    def _show_parameters(self, *_hook_arguments: Any) -> None:
        while self._hidden:
            group, parameters = self._hidden.pop()
            group["params"] = parameters


hide_from_dynamo(DrySteps._look_up, callees_too=True)
hide_from_dynamo(DrySteps._learn, callees_too=True)
