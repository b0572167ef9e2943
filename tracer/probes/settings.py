"""torch's global settings that decide which bits come out, whenever they change."""

import os
from typing import Any

import torch

from ..format.vocabulary import Kind
from ..runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    last: dict[str, Any] = {}
    looked_at = -1

    def look() -> None:
        nonlocal last, looked_at
        is_new_trace = recorder.is_first_mention(Kind.SETTINGS)
        if is_new_trace or looked_at != recorder.step:
            looked_at = recorder.step
            if (current := _current()) != last or is_new_trace:
                last = current
                recorder.event(Kind.SETTINGS, details=current, stack=())

    recorder.on_computing.append(look)


def turn_on_determinism() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


def _current() -> dict[str, Any]:
    backends: Any = torch.backends
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_deterministic": backends.cudnn.deterministic,
        "cudnn_benchmark": backends.cudnn.benchmark,
        # Asking for `allow_tf32` raises in a program that has set these.
        "matmul_precision": backends.cuda.matmul.fp32_precision,
        "convolution_precision": backends.cudnn.conv.fp32_precision,
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "threads": torch.get_num_threads(),
    } | ({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_initialized() else {})
