"""Private APIs of Dynamo, the part of `torch.compile` that traces Python code."""

import sys
from types import FrameType
from typing import Any

import torch

_C: Any = torch._C


def hide_from_dynamo(function: Any, *, callees_too: bool) -> None:
    """Keep Dynamo from tracing a function, and with `callees_too` everything that it calls.

    This is like `torch.compiler.disable`, without the seconds that importing Dynamo takes.
    """
    frames = _C._dynamo.eval_frame
    actions = frames._FrameAction
    callees = actions.SKIP if callees_too else actions.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(actions.SKIP, callees)
    )


def has_compiled() -> bool:
    """Return whether `torch.compile` has compiled any graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def is_start_of_compilation(frame: FrameType) -> bool:
    """Return whether a frame is one of those in which Dynamo takes over a function."""
    return frame.f_globals.get("__name__") == "torch._dynamo.convert_frame"
