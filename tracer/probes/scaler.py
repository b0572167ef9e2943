"""Records the calls of an enabled GradScaler, with the unscaled loss and the scale."""

import functools
from typing import Any

from torch.amp.grad_scaler import GradScaler

from ranktrace._tracer.format.event_details import ScalerOptimizerDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.patching import Observation, intercept_subclasses, remember_origins
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.training import scaler_scale


def install(recorder: Recorder) -> None:
    """Observe `scale`, `unscale_`, `step` and `update`, also in subclasses."""
    probes = {
        "scale": functools.partial(_call, recorder, Kind.SCALE_LOSS),
        "unscale_": functools.partial(_call, recorder, Kind.UNSCALE),
        "step": functools.partial(_call, recorder, Kind.SCALER_STEP),
        "update": functools.partial(_call, recorder, Kind.SCALER_UPDATE),
    }
    intercept_subclasses(recorder, GradScaler, probes)
    remember_origins(recorder, GradScaler)


def _call(
    recorder: Recorder, kind: Kind, scaler: GradScaler, /, *args: Any, **kwargs: Any
) -> Observation:
    if not scaler.is_enabled() or recorder.enclosing(kind):
        return
    label = recorder.labels.of(scaler)
    if recorder.is_first_time((Kind.SCALER, label)):
        recorder.event(Kind.SCALER, label, stack=recorder.origins.get(scaler))
    arguments = [*args, *kwargs.values()]
    first_argument = arguments[0] if arguments else None

    if kind in (Kind.SCALE_LOSS, Kind.SCALER_UPDATE):
        with recorder.span(kind, label) as span:
            if kind is Kind.SCALE_LOSS:
                span.read(Role.LOSS, tensors_in(first_argument))
            yield
            span.read(Role.LOSS_SCALE, tensors_in(scaler_scale(scaler)))
        return

    optimizer = recorder.labels.of(first_argument)
    steps_before = recorder.counts[Kind.OPTIMIZER_STEP, Phase.BEGIN]
    details: ScalerOptimizerDetails = {"optimizer": optimizer}
    with recorder.span(kind, label, details):
        yield
        has_stepped = recorder.counts[Kind.OPTIMIZER_STEP, Phase.BEGIN] != steps_before
        if kind is Kind.SCALER_STEP and not has_stepped:
            # The gradients have overflowed. The skipped update still ends its step.
            outer_steps = recorder.enclosing(Kind.OPTIMIZER_STEP)
            recorder.counter.update(outer_steps[0].subject if outer_steps else optimizer)
