"""Outermost module calls, with their inputs and outputs and the weights that they start from."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ..format.vocabulary import Kind, Role
from ..runtime.catalog import Model
from ..runtime.patching import Observation, observed
from ..runtime.recorder import Recorder, Span
from ..runtime.rng import sample_rng
from ..runtime.samples import tensors_in
from ..runtime.weights import declare, read_weights
from ..torch_private import hide_from_dynamo, inside_autograd_engine, is_data_parallel_replica


def install(recorder: Recorder) -> None:
    # Global forward hooks would make compiled models recompile, and per-module hooks would turn
    # off the fast path of TransformerEncoderLayer, which changes its results.
    plain, thread = Module.__call__, recorder.thread
    outermost = observed(recorder, plain, functools.partial(_forward, recorder))

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.modules_hidden:
            return plain(*args, **kwargs)
        thread.modules_hidden = True
        try:
            return outermost(*args, **kwargs)
        finally:
            thread.modules_hidden = False

    hide_from_dynamo(call, callees_too=False)
    Module.__call__ = call  # type: ignore[method-assign]


def _forward(recorder: Recorder, module: Module, /, *args: Any, **kwargs: Any) -> Observation:
    if is_data_parallel_replica(module):
        return
    model, path = recorder.catalog.place(module)
    models = [model, *model.nested] if model else []
    for each in models:
        declare(recorder, each)
    details = {
        "class": type(module).__name__,
        "module": path,
        "training": module.training,
        "grad": torch.is_grad_enabled(),
        "autocast": _autocast_dtype(),
    }
    with recorder.span(Kind.FORWARD, model.label if model else "", details) as span:
        if inside_autograd_engine():  # checkpointing computes again what was already read
            yield
            return
        recorder.keep(span.seq, Role.RNG_BEFORE, sample_rng())
        _read_changed_weights(recorder, span, models)
        span.read(Role.INPUT, tensors_in({**dict(enumerate(args)), **kwargs}))
        output = yield
        span.read(Role.OUTPUT, tensors_in(output))
        recorder.keep(span.seq, Role.RNG_AFTER, sample_rng())


def _read_changed_weights(recorder: Recorder, span: Span, models: list[Model]) -> None:
    """Once for training and once for evaluation, not for each of a thousand generated tokens."""
    grad, generation = torch.is_grad_enabled(), recorder.catalog.generation
    for model in models:
        if model.read_at.get(grad) != generation:
            model.read_at[grad] = generation
            read_weights(recorder, span.seq, model)


def _autocast_dtype() -> str | None:
    for device in ("cuda", "cpu", "xpu", "mps"):
        if torch.is_autocast_enabled(device):
            return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return None
