"""Calls of GradScaler, with the unscaled loss and the scale."""

import functools
from typing import Any

from torch.amp.grad_scaler import GradScaler

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.patching import Observation, intercept_subclasses, remember_origins
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.tensors import scaler_scale

_KINDS = {
    "scale": Kind.SCALE_LOSS,
    "unscale_": Kind.UNSCALE,
    "step": Kind.SCALER_STEP,
    "update": Kind.SCALER_UPDATE,
}


def install(recorder: Recorder) -> None:
    probes = {name: functools.partial(_call, recorder, kind) for name, kind in _KINDS.items()}
    intercept_subclasses(recorder, GradScaler, {**probes})
    remember_origins(recorder, GradScaler)


def _call(
    recorder: Recorder, kind: Kind, scaler: GradScaler, /, *args: Any, **kwargs: Any
) -> Observation:
    if not scaler.is_enabled() or recorder.enclosing(kind):
        return
    label = recorder.labels.of(scaler)
    if recorder.is_first_time((Kind.SCALER, label)):
        recorder.event(Kind.SCALER, label, stack=recorder.origins.get(scaler))
    updates = recorder.counts[Kind.OPTIMIZER_STEP, Phase.BEGIN]
    argument = next(iter([*args, *kwargs.values()]), None)
    takes_optimizer = kind in (Kind.UNSCALE, Kind.SCALER_STEP)
    details = {"optimizer": recorder.labels.of(argument)} if takes_optimizer else {}
    with recorder.span(kind, label, details) as span:
        if kind is Kind.SCALE_LOSS:
            span.read(Role.LOSS, tensors_in(argument))
        yield
        if not takes_optimizer:
            span.read(Role.LOSS_SCALE, tensors_in(scaler_scale(scaler)))
        if (
            kind is Kind.SCALER_STEP
            and recorder.counts[Kind.OPTIMIZER_STEP, Phase.BEGIN] == updates
        ):
            outer = recorder.enclosing(Kind.OPTIMIZER_STEP)
            recorder.counter.update(outer[0].subject if outer else details["optimizer"])
