"""Keeps the latest real input and output of each module that the program itself calls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ranktrace._replay.subjects.saved.module_copies import (
    float_outputs,
    is_plain_input,
    map_tensors,
)
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.determinism.rng import generator_hashes
from ranktrace._tracer.runtime.patching import Observation, Probe, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.modules import NORMALISATION_CLASS
from ranktrace._tracer.torch_private.tensors import operators_unobserved


@dataclass(kw_only=True)
class ModuleCall:
    """One call of a module, without its autograd graph."""

    inputs: tuple[Any, Any]  # the arguments and the keywords
    outputs: list[torch.Tensor]
    is_training: bool  # the module's mode
    is_repeatable: bool  # it drew no random number, and used no statistics of its batch
    communicates: bool
    under_autocast: bool
    weights: dict[str, torch.Tensor]  # in a distributed job, the first elements of each, by name


def observe_outermost_calls(recorder: Recorder, probe: Probe) -> None:
    """Put a probe around each call of a module that no other module makes."""
    thread = recorder.thread
    original = Module.__call__
    as_outermost = observed(recorder, original, probe, commit=False)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.in_forward or thread.in_loader or inside_autograd_engine():
            return original(*args, **kwargs)
        return as_outermost(*args, **kwargs)

    hide_from_dynamo(call, callees_too=False)
    Module.__call__ = call  # type: ignore[method-assign]


def record_call(
    recorder: Recorder,
    module: Module,
    inputs: tuple[Any, Any],
    sample_weights: Callable[[], dict[str, torch.Tensor]],
    keep: Callable[[ModuleCall], None],
) -> Observation:
    """Observe one call, and `keep` it if its input can be given again."""
    if not is_plain_input(inputs[0]) or not is_plain_input(inputs[1]):
        return
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    weights = sample_weights() if is_distributed else {}
    collectives = recorder.counts[Kind.COLLECTIVE, Phase.BEGIN]
    generators = generator_hashes()
    output = yield
    communicates = recorder.counts[Kind.COLLECTIVE, Phase.BEGIN] > collectives
    is_repeatable = generator_hashes() == generators
    if communicates:  # only then is the output ever used in place of a second run
        is_repeatable &= not any(map(_uses_batch_statistics, module.modules()))
    with operators_unobserved():
        call = ModuleCall(
            inputs=map_tensors(inputs, torch.Tensor.detach),
            outputs=[tensor.detach() for tensor in float_outputs(output)],
            is_training=getattr(module, "training", False),
            is_repeatable=is_repeatable,
            communicates=communicates,
            under_autocast=torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
            weights=weights,
        )
    keep(call)


def _uses_batch_statistics(layer: Module) -> bool:
    return layer.training and isinstance(layer, NORMALISATION_CLASS)
