"""Records gradient clipping, with its limit and the norm that it found or was given.

No probe here looks at `parameters`: that may be a generator, which only torch may consume.
"""

import functools
from typing import Any

from torch.nn import utils

from ranktrace._tracer.format.event_details import ClipDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import json_value
from ranktrace._tracer.runtime.tensors.named import tensors_in


def install(recorder: Recorder) -> None:
    """Observe the three clipping functions of `torch.nn.utils`."""
    for name, probe in (("clip_grad_norm_", _by_norm), ("clip_grad_value_", _by_value)):
        intercept(recorder, utils, name, functools.partial(probe, recorder))
        setattr(utils.clip_grad, name, getattr(utils, name))
    intercept(recorder, utils, "clip_grads_with_norm_", functools.partial(_with_norm, recorder))


def norm_details(max_norm: Any, norm_type: Any) -> ClipDetails:
    """Return the details of an event that clips by norm. The adapter of FSDP uses this too."""
    details: ClipDetails = {"limit": _limit(max_norm)}
    order = json_value(norm_type)
    if order != 2:
        details["norm_type"] = str(order)  # JSON has no infinity
    return details


def _by_norm(
    recorder: Recorder,
    /,
    parameters: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    *_args: Any,
    **_kwargs: Any,
) -> Observation:
    with recorder.span(Kind.CLIP, "clip_grad_norm_", norm_details(max_norm, norm_type)) as span:
        total_norm = yield
        span.read(Role.GRADIENT_NORM, tensors_in(total_norm))


def _with_norm(
    recorder: Recorder,
    /,
    parameters: Any = None,
    max_norm: Any = None,
    total_norm: Any = None,
    *_args: Any,
    **_kwargs: Any,
) -> Observation:
    details: ClipDetails = {"limit": _limit(max_norm)}
    with recorder.span(Kind.CLIP, "clip_grads_with_norm_", details) as span:
        yield
        span.read(Role.GRADIENT_NORM, tensors_in(total_norm))


def _by_value(
    recorder: Recorder,
    /,
    parameters: Any = None,
    clip_value: Any = None,
    *_args: Any,
    **_kwargs: Any,
) -> Observation:
    details: ClipDetails = {"limit": _limit(clip_value)}
    with recorder.span(Kind.CLIP, "clip_grad_value_", details):
        yield


def _limit(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None
