"""torch's global settings that decide which bits come out, whenever they change."""

import os
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.determinism import numerics
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    last: dict[str, Any] = {}
    looked_at = -1

    def look() -> None:
        nonlocal last, looked_at
        is_new_trace = recorder.is_first_time(Kind.SETTINGS)
        if is_new_trace or looked_at != recorder.step:
            looked_at = recorder.step
            current = ({} if is_new_trace else last) | numerics.read(numerics.COMMON_SETTINGS)
            current["threads"] = torch.get_num_threads()
            if is_new_trace or torch.cuda.is_initialized():
                current |= numerics.read(numerics.GPU_SETTINGS)
            if torch.cuda.is_initialized() and "gpu" not in current:
                current["gpu"] = torch.cuda.get_device_name()
            if current != last or is_new_trace:
                last = current
                recorder.event(Kind.SETTINGS, details=current, stack=())

    recorder.before_batch_or_forward.append(look)


def turn_on_determinism() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
