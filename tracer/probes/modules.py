"""Outermost module calls, with their inputs and outputs and the weights that they start from."""

import functools
import pickle
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.batches.contents import read_contents
from ranktrace._tracer.runtime.determinism.draw_finder import DrawFinder
from ranktrace._tracer.runtime.determinism.rng import (
    GeneratorStates,
    generator_hashes,
    generator_states,
    read_generators,
)
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.levels.submodules import observe_submodule
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.models.train_modes import TrainModes
from ranktrace._tracer.runtime.models.weights import declare_model, read_changed_weights
from ranktrace._tracer.runtime.patching import Observation, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces, tensors_in
from ranktrace._tracer.torch_private.tensors import (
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
    inner = observed(recorder, plain, functools.partial(observe_submodule, recorder), commit=False)

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.in_loader:
            return plain(*args, **kwargs)
        if thread.in_forward:
            if thread.called is not None:
                thread.called[id(args[0])] = args[0]
            return (inner if recorder.records_submodules else plain)(*args, **kwargs)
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
        self._modes = TrainModes(recorder.catalog)
        self._draws_in_eval: IdentityMap[Module, int] = IdentityMap()  # how often it has
        self._draws_by_function: IdentityMap[Module, bool] = IdentityMap()  # in training

    def observe(self, module: Module, /, *args: Any, **kwargs: Any) -> Observation:
        if self._recorder.is_muted or is_data_parallel_replica(module):
            return
        recorder, thread = self._recorder, self._recorder.thread
        model, path = recorder.catalog.place(module)
        models = [model, *model.nested] if model else []
        for each in models:
            declare_model(recorder, each)
        recorder.expect_batch_or_forward()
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
                    yield from self._watch_recomputation(span)
                else:
                    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
                    before = self._read_generators(span, Role.RNG_BEFORE)
                    self._read_before(span, models, arguments)
                    is_eval = not details["training"] and not details["switched"]
                    if is_eval:
                        output = yield from self._watch_draws(module)
                    else:
                        output = yield from self._watch_training(module, details)
                    self._read_after(span, output)
                    after = self._read_generators(span, Role.RNG_AFTER)
                    recorder.marks.after_forward(recorder.step, before.hashes, after)
            finally:
                thread.module, thread.called = "", None

    def _read_generators(self, span: Span, role: Role) -> GeneratorStates:
        generators = read_generators()
        self._recorder.add_fingerprints(span.seq, role, generators.samples)
        return generators

    def _read_before(self, span: Span, models: list[TrackedModel], arguments: object) -> None:
        recorder, grad = self._recorder, torch.is_grad_enabled()
        for model in models:
            model.is_unseen &= not grad
            read_changed_weights(recorder, span.seq, model, grad=grad)
        inputs = read_contents(recorder, span, Role.INPUT, arguments)
        forwards = recorder.counts[Kind.FORWARD, Phase.BEGIN]
        if models and grad and recorder.step < _FIRST_STEPS and forwards <= _FIRST_FORWARDS:
            span.read(Role.SAMPLE, _rows(inputs))
            recorder.thread.called = {}

    def _read_after(self, span: Span, output: Any) -> None:
        recorder = self._recorder
        span.read(Role.OUTPUT, tensors_in(output))
        if called := recorder.thread.called:
            layers = (each for each in called.values() if any(own_parameters(each)))
            places = map(recorder.catalog.known_place, layers)
            span.outcome["called"] = [[model.label, path] for model, path in places if model]

    def _watch_recomputation(self, span: Span) -> Observation:
        """Checkpointing rewinds torch's generators, and no others."""
        if self._recorder.step >= _FIRST_STEPS:
            yield
            return
        before = _other_generators()
        try:
            yield
        finally:  # it may be stopped early, by an exception
            if drew := [name for name, now in _other_generators().items() if now != before[name]]:
                span.outcome["drew"] = drew

    def _watch_training(self, module: Module, details: dict[str, Any]) -> Any:
        """A module that draws with no dropout layer may well go on doing so in eval."""
        if any(details["dropout"]) or self._draws_by_function.get(module) is not None:
            return (yield)
        before = generator_hashes()
        output = yield
        is_plain = self._recorder.catalog.unwrap(module) is module  # so not compiled
        self._draws_by_function[module] = is_plain and generator_hashes() != before
        return output

    def _watch_draws(self, module: Module) -> Any:
        """Once a module is known to draw, find out in one call in eval what does."""
        times, finder = self._draws_in_eval.get(module) or 0, DrawFinder()
        times = times or int(bool(self._draws_by_function.get(module)))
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


def _other_generators() -> dict[str, Any]:
    states = generator_states()
    numpy = pickle.dumps(states["numpy"])
    return {"python": states["python"], "numpy": numpy}


def _rows(inputs: list[NamedTensor]) -> list[NamedTensor]:
    """Of the first input that can be a batch."""
    for piece in local_pieces(inputs):
        tensor = piece.tensor
        if tensor.layout is torch.strided and tensor.dim() and piece.placement is None:
            with operators_unobserved():
                rows = tensor.detach().unbind() if len(tensor) <= _MOST_SAMPLES else ()
            return [NamedTensor(str(number), row) for number, row in enumerate(rows)]
    return []


def _autocast_dtype() -> str | None:
    for device in ("cuda", "cpu", "xpu", "mps"):
        if torch.is_autocast_enabled(device):
            return dtype_name(torch.get_autocast_dtype(device))
    return None
