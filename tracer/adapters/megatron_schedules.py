"""Handles what Megatron-Core's pipeline schedules do around forward and backward passes.

They free a stage's output before its backward pass, and give a stage what its neighbours sent by
other ways than its arguments.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.models.freed_losses import freed_losses
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.tensors import operators_unobserved

MODULE = "megatron.core.pipeline_parallel.schedules"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the functions that every schedule calls for each micro-batch."""
    intercept(recorder, module, "deallocate_output_tensor", _free_output, commit=False)
    for name, probe in (("forward_step", _forward_step), ("backward_step", _backward_step)):
        intercept(recorder, module, name, functools.partial(probe, recorder), commit=False)


def _free_output(out: Any, deallocate_pipeline_outputs: bool = False) -> Observation:
    if not deallocate_pipeline_outputs or not isinstance(out, torch.Tensor):
        return
    if freed_losses.get(out) is None:  # the interleaved schedule frees some outputs twice
        with operators_unobserved():
            freed_losses[out] = [out.data] if out.numel() == 1 else []
    yield from ()


def _forward_step(
    recorder: Recorder,
    /,
    forward_step_func: Any = None,
    data_iterator: Any = None,
    model: Any = None,
    num_microbatches: Any = None,
    input_tensor: Any = None,
    *_args: Any,
    **_kwargs: Any,
) -> Observation:
    _record_stage_input(recorder, "activation", input_tensor)
    yield from ()


def _backward_step(
    recorder: Recorder,
    /,
    input_tensor: Any = None,
    output_tensor: Any = None,
    output_tensor_grad: Any = None,
    *_args: Any,
    **_kwargs: Any,
) -> Observation:
    _record_stage_input(recorder, "gradient", output_tensor_grad)
    yield from ()


def _record_stage_input(recorder: Recorder, subject: str, value: Any) -> None:
    """This tells a stage that makes a NaN from one that is handed it."""
    if tensors := tensors_in(value):
        recorder.read(recorder.event(Kind.STAGE_INPUT, subject), Role.RECEIVED, tensors)
