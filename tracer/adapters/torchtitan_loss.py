"""Marks the backward passes inside torchtitan's chunked loss as parts of the one that follows.

That loss calls backward on each chunk of the logits. It then returns their sum, on which the
trainer calls backward for the rest of the model. So each token's loss reaches two passes.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.format.event_details import FrameworkBackwardDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "torchtitan.components.loss"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the chunked loss, if this version has it."""
    if hasattr(module, "ChunkedLossWrapper"):
        intercept(
            recorder, module.ChunkedLossWrapper, "__call__", functools.partial(_loss, recorder)
        )


def _loss(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    if torch.is_grad_enabled():
        # FSDP holds the head's gradient back until the last chunk.
        details: FrameworkBackwardDetails = {"keeps_gradients": True, "partial_losses": True}
        with recorder.span(Kind.FRAMEWORK_BACKWARD, "ChunkedLossWrapper", details):
            yield
