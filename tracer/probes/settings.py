"""Records torch's global numeric settings, such as TF32, at first and whenever they change.

`runtime/determinism/numerics.py` lists them.
"""

import torch

from ranktrace._tracer.format.event_details import SettingsDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.determinism import numerics
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    """Check the settings before the first batch or forward pass of each step."""
    recorder.hooks.before_batch_or_forward.append(_SettingsProbe(recorder).check)


class _SettingsProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._recorded: SettingsDetails = {}
        self._checked_step = -1

    def check(self) -> None:
        recorder = self._recorder
        is_new_trace = recorder.is_first_time(Kind.SETTINGS)
        if is_new_trace:
            self._recorded = {}
        elif self._checked_step == recorder.step:
            return
        self._checked_step = recorder.step

        current = self._recorded | numerics.read(numerics.COMMON_SETTINGS)
        current["threads"] = torch.get_num_threads()
        uses_gpu = torch.cuda.is_initialized()
        if is_new_trace or uses_gpu:
            current |= numerics.read(numerics.GPU_SETTINGS)
        if uses_gpu and "gpu" not in current:
            current["gpu"] = torch.cuda.get_device_name()
        if current != self._recorded:
            self._recorded = current
            recorder.event(Kind.SETTINGS, details=current, stack=())
