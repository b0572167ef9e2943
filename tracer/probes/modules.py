"""Outermost module calls, with their inputs and outputs and the weights that they start from."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ..format.vocabulary import Kind, Phase, Role
from ..runtime.catalog import Model
from ..runtime.draws import DrawFinder
from ..runtime.identity import IdentityMap
from ..runtime.modes import Modes
from ..runtime.patching import Observation, observed
from ..runtime.pieces import Named, pieces, tensors_in
from ..runtime.recorder import Recorder, Span
from ..runtime.rng import generator_hashes, sample_rng
from ..runtime.submodules import observe_submodule
from ..runtime.weights import declare, read_changed_weights
from ..torch_private import (
    hide_from_dynamo,
    inside_autograd_engine,
    is_data_parallel_replica,
    operators_unobserved,
    own_parameters,
)

# The first steps also say which submodules ran, and give each sample a hash of its own.
_FIRST_STEPS, _FIRST_FORWARDS, _MOST_SAMPLES = 5, 200, 256


def install(recorder: Recorder) -> None:
    # Global forward hooks would make compiled models recompile, and per-module hooks would turn
    # off the fast path of TransformerEncoderLayer, which changes its results.
    plain, thread = Module.__call__, recorder.thread
    outermost = observed(recorder, plain, _Forward(recorder).observe)
    inner = observed(recorder, plain, functools.partial(observe_submodule, recorder))

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.in_loader:
            return plain(*args, **kwargs)
        if thread.in_forward:
            if thread.called is not None:
                thread.called[id(args[0])] = args[0]
            return (inner if recorder.is_deep else plain)(*args, **kwargs)
        thread.in_forward = True
        try:
            return outermost(*args, **kwargs)
        finally:
            thread.in_forward = False

    hide_from_dynamo(call, callees_too=False)
    Module.__call__ = call  # type: ignore[method-assign]


class _Forward:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._modes = Modes(recorder.catalog)
        self._draws_in_eval: IdentityMap[Module, int] = IdentityMap()  # how often it has

    def observe(self, module: Module, /, *args: Any, **kwargs: Any) -> Observation:
        if is_data_parallel_replica(module):
            return
        recorder, thread = self._recorder, self._recorder.thread
        model, path = recorder.catalog.place(module)
        models = [model, *model.nested] if model else []
        for each in models:
            declare(recorder, each)
        recorder.before_computing()
        details = {
            "class": type(module).__name__,
            "module": path,
            "grad": torch.is_grad_enabled(),
            "autocast": _autocast_dtype(),
            **self._modes.of(recorder.catalog.unwrap(module)),
        }
        with recorder.span(Kind.FORWARD, model.label if model else "", details) as span:
            thread.module = path if model else f"<{details['class']}>"
            try:
                if inside_autograd_engine():  # checkpointing computes again what was already read
                    yield
                else:
                    inputs = tensors_in({**dict(enumerate(args)), **kwargs})
                    self._read_before(span, models, inputs)
                    is_eval = not details["training"] and not details["switched"]
                    output = yield from self._watch_draws(module) if is_eval else _just_wait()
                    self._read_after(span, output)
            finally:
                thread.module, thread.called = "", None

    def _read_before(self, span: Span, models: list[Model], inputs: list[Named]) -> None:
        recorder, grad = self._recorder, torch.is_grad_enabled()
        recorder.add_samples(span.seq, Role.RNG_BEFORE, sample_rng())
        for model in models:
            model.is_unseen &= not grad
            read_changed_weights(recorder, span.seq, model, grad=grad)
        span.read(Role.INPUT, inputs)
        forwards = recorder.counts[Kind.FORWARD, Phase.BEGIN]
        if models and grad and recorder.step < _FIRST_STEPS and forwards <= _FIRST_FORWARDS:
            span.read(Role.SAMPLE, _rows(inputs))
            recorder.thread.called = {}

    def _read_after(self, span: Span, output: Any) -> None:
        recorder = self._recorder
        span.read(Role.OUTPUT, tensors_in(output))
        recorder.add_samples(span.seq, Role.RNG_AFTER, sample_rng())
        if called := recorder.thread.called:
            layers = (each for each in called.values() if any(own_parameters(each)))
            places = map(recorder.catalog.known_place, layers)
            span.outcome["called"] = [[model.label, path] for model, path in places if model]

    def _watch_draws(self, module: Module) -> Any:
        """The second time that a module draws in eval, find out what does."""
        times, finder = self._draws_in_eval.get(module) or 0, DrawFinder()
        before = generator_hashes()
        if times == 1:
            finder.start()
        try:
            output = yield
        finally:
            finder.stop()
        if generator_hashes() != before or times == 1:
            self._draws_in_eval[module] = times + 1
        for function, stack in finder.found.items():
            self._recorder.event(Kind.DRAW, function, stack=stack)
        return output


def _just_wait() -> Any:
    return (yield)


def _rows(inputs: list[Named]) -> list[Named]:
    """Of the first input that can be a batch."""
    for piece in pieces(inputs):
        tensor = piece.tensor
        if tensor.layout is torch.strided and tensor.dim() and piece.placement is None:
            with operators_unobserved():
                rows = tensor.detach().unbind() if len(tensor) <= _MOST_SAMPLES else ()
            return [Named(str(number), row) for number, row in enumerate(rows)]
    return []


def _autocast_dtype() -> str | None:
    for device in ("cuda", "cpu", "xpu", "mps"):
        if torch.is_autocast_enabled(device):
            return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return None
