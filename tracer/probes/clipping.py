"""Gradient clipping, with the limit and the norm that it found."""

import functools
from typing import Any

from torch.nn import utils

from ..format.vocabulary import Kind, Role
from ..runtime.patching import Observation, intercept
from ..runtime.pieces import tensors_in
from ..runtime.recorder import Recorder

_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_")


def install(recorder: Recorder) -> None:
    for name in _FUNCTIONS:
        intercept(recorder, utils, name, functools.partial(_clip, recorder, name))
        setattr(utils.clip_grad, name, getattr(utils, name))
    name = "clip_grads_with_norm_"
    intercept(recorder, utils, name, functools.partial(_clip, recorder, name))


def _clip(recorder: Recorder, name: str, /, *args: Any, **kwargs: Any) -> Observation:
    # The parameters may be a generator, which only torch may consume.
    limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
    details = {"limit": limit if isinstance(limit, int | float) else None}
    with recorder.span(Kind.CLIP, name, details) as span:
        span.read(Role.GRADIENT_NORM, tensors_in((yield)))
