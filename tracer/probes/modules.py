"""Records forward passes: each outermost call of a module, with its inputs, outputs and weights.

At the levels `module` and `op`, the calls inside it go to `runtime/levels/submodules.py`.
"""

import functools
import pickle
from collections.abc import Generator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.format.event_details import ForwardDetails, ForwardOutcome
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
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.models.train_modes import TrainModes
from ranktrace._tracer.runtime.models.weights import read_changed_weights
from ranktrace._tracer.runtime.patching import Observation, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.samples.model_inputs import InputSamples
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces, tensors_in
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.modules import is_data_parallel_replica, own_parameters
from ranktrace._tracer.torch_private.tensors import operators_unobserved

# The first forward passes also list the submodules that ran, and give each sample its own hash.
# That is too slow for every step.
_DETAILED_STEPS = 5
_DETAILED_FORWARDS = 200
_MAX_HASHED_SAMPLES = 256

_PassingOutput = Generator[None, Any, Any]  # a part of a probe, which returns the module's output


def install(recorder: Recorder) -> None:
    """Replace `Module.__call__`.

    Global forward hooks would make compiled models recompile, and per-module hooks would turn off
    the fast path of TransformerEncoderLayer, which changes its results.
    """
    thread = recorder.thread
    original = Module.__call__
    as_outermost = observed(recorder, original, _ForwardProbe(recorder).observe)
    submodule_probe = functools.partial(observe_submodule, recorder)
    as_submodule = observed(recorder, original, submodule_probe, commit=False)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.in_loader:
            return original(*args, **kwargs)
        if thread.in_forward:
            if thread.called is not None:
                thread.called[id(args[0])] = args[0]
            if recorder.records_submodules:
                return as_submodule(*args, **kwargs)
            return original(*args, **kwargs)
        thread.in_forward = True
        try:
            return as_outermost(*args, **kwargs)
        finally:
            thread.in_forward = False

    hide_from_dynamo(call, callees_too=False)
    Module.__call__ = call  # type: ignore[method-assign]


class _ForwardProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._modes = TrainModes(recorder.catalog)
        self._samples = InputSamples(recorder)
        # By module: how often it drew random numbers in eval mode.
        self._draws_in_eval: IdentityMap[Module, int] = IdentityMap()
        # By module: whether it drew in train mode although no dropout layer was active.
        self._draws_without_dropout: IdentityMap[Module, bool] = IdentityMap()

    def observe(self, module: Module, /, *args: Any, **kwargs: Any) -> Observation:
        if self._recorder.is_muted or is_data_parallel_replica(module):
            return
        recorder, thread = self._recorder, self._recorder.thread
        model, path = recorder.catalog.place(module)
        models = [model, *model.nested] if model else []
        for each in models:
            declare_model(recorder, each)
        recorder.expect_batch_or_forward()
        details: ForwardDetails = {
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
                    return
                before = self._read_generators(span, Role.RNG_BEFORE)
                inputs = self._read_before(span, models, {**dict(enumerate(args)), **kwargs})
                if model:
                    self._samples.record(span, details, inputs)
                if details["training"] or details["switched"]:
                    output = yield from self._watch_train_mode(module, any(details["dropout"]))
                else:
                    output = yield from self._watch_eval_mode(module)
                self._read_after(span, output)
                after = self._read_generators(span, Role.RNG_AFTER)
                recorder.marks.after_forward(recorder.step, before.hashes, after)
            finally:
                thread.module = ""
                thread.called = None

    def _read_generators(self, span: Span[ForwardOutcome], role: Role) -> GeneratorStates:
        generators = read_generators()
        self._recorder.add_fingerprints(span.seq, role, generators.fingerprints)
        return generators

    def _read_before(
        self, span: Span[ForwardOutcome], models: list[TrackedModel], arguments: dict[Any, Any]
    ) -> list[NamedTensor]:
        """Read the weights and the arguments, and return the tensors among the arguments."""
        recorder = self._recorder
        grad = torch.is_grad_enabled()
        for model in models:
            if grad:
                model.has_hidden_calls = False
            read_changed_weights(recorder, span.seq, model, grad=grad)
        inputs = read_contents(recorder, span, Role.INPUT, arguments)
        forwards = recorder.counts[Kind.FORWARD, Phase.BEGIN]
        if models and grad and recorder.step < _DETAILED_STEPS and forwards <= _DETAILED_FORWARDS:
            span.read(Role.SAMPLE, _samples_of(inputs))
            recorder.thread.called = {}
        return inputs

    def _read_after(self, span: Span[ForwardOutcome], output: Any) -> None:
        recorder = self._recorder
        span.read(Role.OUTPUT, tensors_in(output))
        if not recorder.thread.called:
            return
        called = []
        for submodule in recorder.thread.called.values():
            model, path = recorder.catalog.known_place(submodule)
            if model and any(own_parameters(submodule)):
                called.append([model.label, path])
        span.outcome["called"] = called

    def _watch_recomputation(self, span: Span[ForwardOutcome]) -> Observation:
        """Note draws from Python's and NumPy's generators, which checkpointing does not rewind."""
        if self._recorder.step >= _DETAILED_STEPS:
            yield
            return
        before = _non_torch_generators()
        try:
            yield
        finally:  # checkpointing may stop the call early, by an exception
            after = _non_torch_generators()
            drew = [name for name in after if after[name] != before[name]]
            if drew:
                span.outcome["drew"] = drew

    def _watch_train_mode(self, module: Module, has_dropout_layers: bool) -> _PassingOutput:
        """Check once if a module draws with no dropout layer. It may then draw in eval too."""
        if has_dropout_layers or self._draws_without_dropout.get(module) is not None:
            return (yield)
        before = generator_hashes()
        output = yield
        is_unwrapped = self._recorder.catalog.unwrap(module) is module  # so it is not compiled
        self._draws_without_dropout[module] = is_unwrapped and generator_hashes() != before
        return output

    def _watch_eval_mode(self, module: Module) -> _PassingOutput:
        """Once a module is known to draw, use one call in eval mode to find which function does."""
        draws = self._draws_in_eval.get(module) or 0
        if draws == 0 and self._draws_without_dropout.get(module):
            draws = 1
        is_searched = draws == 1
        finder = DrawFinder()
        before = generator_hashes()
        if is_searched:
            finder.start()
        try:
            output = yield
        finally:
            finder.stop()
        if generator_hashes() != before or is_searched:
            self._draws_in_eval[module] = draws + 1
        for function, stack in finder.found.items():
            self._recorder.event(Kind.DRAW, function, stack=stack)
        return output


def _non_torch_generators() -> dict[str, Any]:
    """Return the states of Python's and NumPy's generators, in a form that `==` can compare."""
    states = generator_states()
    return {"python": states["python"], "numpy": pickle.dumps(states["numpy"])}


def _samples_of(inputs: list[NamedTensor]) -> list[NamedTensor]:
    """Return the rows of the first input that can be a batch, unless there are too many."""
    for piece in local_pieces(inputs):
        tensor = piece.tensor
        if tensor.layout is torch.strided and tensor.dim() and piece.placement is None:
            with operators_unobserved():
                if len(tensor) > _MAX_HASHED_SAMPLES:
                    return []
                rows = tensor.detach().unbind()
            return [NamedTensor(str(number), row) for number, row in enumerate(rows)]
    return []


def _autocast_dtype() -> str | None:
    for device in ("cuda", "cpu", "xpu", "mps"):
        if torch.is_autocast_enabled(device):
            return dtype_name(torch.get_autocast_dtype(device))
    return None
