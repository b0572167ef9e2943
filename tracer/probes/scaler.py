"""Calls of GradScaler, with the unscaled loss and the scale."""

import functools
from typing import Any

from torch.amp.grad_scaler import GradScaler

from ..format.vocabulary import Kind, Role
from ..runtime.patching import Observation, intercept_subclasses
from ..runtime.recorder import Recorder
from ..runtime.samples import tensors_in
from ..torch_private import scaler_scale

_KINDS = {
    "scale": Kind.SCALE_LOSS,
    "unscale_": Kind.UNSCALE,
    "step": Kind.SCALER_STEP,
    "update": Kind.SCALER_UPDATE,
}


def install(recorder: Recorder) -> None:
    probes = {name: functools.partial(_call, recorder, kind) for name, kind in _KINDS.items()}
    intercept_subclasses(recorder, GradScaler, {**probes})


def _call(
    recorder: Recorder, kind: Kind, scaler: GradScaler, /, *args: Any, **kwargs: Any
) -> Observation:
    if not scaler.is_enabled() or recorder.enclosing(kind):
        return
    argument = next(iter([*args, *kwargs.values()]), None)
    takes_optimizer = kind in (Kind.UNSCALE, Kind.SCALER_STEP)
    details = {"optimizer": recorder.labels.of(argument)} if takes_optimizer else {}
    with recorder.span(kind, recorder.labels.of(scaler), details) as span:
        if kind is Kind.SCALE_LOSS:
            span.read(Role.LOSS, tensors_in(argument))
        yield
        if not takes_optimizer:
            span.read(Role.LOSS_SCALE, tensors_in(scaler_scale(scaler)))
