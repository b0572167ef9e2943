"""Notes the versions that are known only once training runs: the GPU's, and of late imports."""

import sys

import torch

from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.runtime.process import libraries
from ranktrace._tracer.runtime.recorder import Recorder

# cuDNN is loaded at its first use. Looking takes milliseconds, so it is done in this many steps.
_STEPS_LOOKED_AT = 3


def install(recorder: Recorder) -> None:
    """Look again whenever the program has imported something, and in its first steps on a GPU."""
    probe = _VersionsProbe(recorder)
    recorder.hooks.before_batch_or_forward.append(probe.check)
    recorder.hooks.on_step_end.append(probe.check)
    recorder.hooks.on_exit.append(probe.check)


class _VersionsProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._module_count = 0
        self._cuda: dict[str, str] = {}
        self._cuda_steps: set[int] = set()
        self._noted: dict[str, str] = {}

    def check(self) -> None:
        is_new_trace = self._recorder.is_first_time(Note.VERSIONS)
        is_cuda_due = self._is_cuda_due()
        if not (is_new_trace or is_cuda_due or len(sys.modules) != self._module_count):
            return
        self._module_count = len(sys.modules)
        if is_new_trace:
            self._noted = {}
        if is_cuda_due:
            self._cuda_steps.add(self._recorder.step)
            self._cuda = libraries.cuda_versions()
        versions = libraries.kernel_package_versions() | self._cuda
        if versions != self._noted:
            self._noted = versions
            self._recorder.log.note(Note.VERSIONS, versions)

    def _is_cuda_due(self) -> bool:
        if len(self._cuda_steps) >= _STEPS_LOOKED_AT or self._recorder.step in self._cuda_steps:
            return False
        return bool(torch.cuda.is_initialized())
