"""Handles TransformerEngine's fused gradients, its fp8 scales, and its attention's idle draws."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

from ranktrace._tracer.runtime.framework_state import FrameworkState, framework_states
from ranktrace._tracer.runtime.models.declaration import idle_draw_checks
from ranktrace._tracer.runtime.models.main_gradients import main_gradients
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "transformer_engine.pytorch"


def install(recorder: Recorder, engine: ModuleType) -> None:
    """Register what the recorder should know. No call is observed."""
    main_gradients.are_possible = True  # with `fuse_wgrad_accumulation`
    read_scales = functools.partial(_fp8_scales, recorder)
    framework_states["transformer_engine"] = FrameworkState(read_scales)
    idle_draw_checks.append(functools.partial(_draws_idly, engine.DotProductAttention))


def _fp8_scales(recorder: Recorder) -> dict[str, dict[str, torch.Tensor]]:
    """Return each layer's scales and amax history under delayed scaling.

    These are the tensors of `get_extra_state`. That is not called, since it waits for the device
    and returns a pickle. Restoring them in place also reaches the global buffers, which are views.
    """
    found = {}
    for model in recorder.catalog.models():
        root = model.root()
        if root is None:
            continue
        for path, layer in root.named_modules():
            for direction in ("scaling_fwd", "scaling_bwd"):
                state = vars(layer).get("fp8_meta", {}).get(direction)
                if getattr(state, "amax_history", None) is not None:
                    tensors = {"scale": state.scale, "amax_history": state.amax_history}
                    found[f"{model.label} {path} {direction}"] = tensors
    return found


def _draws_idly(attention_class: Any, root: Module) -> bool:
    """Fused attention reserves random numbers for dropout even where its rate is 0."""
    has_attention = False
    for layer in root.modules():
        if vars(layer).get("attention_dropout") or vars(layer).get("hidden_dropout"):
            return False
        has_attention = has_attention or isinstance(layer, attention_class)
    return has_attention
