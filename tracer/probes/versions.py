"""Notes the versions that are known only once training runs: the GPU's, and of late imports."""

import sys

import torch

from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.runtime.process import libraries
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    """Look again whenever the program has imported something, or has begun to use CUDA."""
    probe = _VersionsProbe(recorder)
    recorder.hooks.before_batch_or_forward.append(probe.check)
    recorder.hooks.on_step_end.append(probe.check)
    recorder.hooks.on_exit.append(probe.check)


class _VersionsProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._module_count = 0
        self._cuda: dict[str, str] = {}
        self._noted: dict[str, str] = {}

    def check(self) -> None:
        is_new_trace = self._recorder.is_first_time(Note.VERSIONS)
        has_begun_cuda = not self._cuda and torch.cuda.is_initialized()
        if not (is_new_trace or has_begun_cuda or len(sys.modules) != self._module_count):
            return
        self._module_count = len(sys.modules)
        if is_new_trace:
            self._noted = {}
        if has_begun_cuda:
            self._cuda = libraries.cuda_versions()
        versions = libraries.kernel_package_versions() | self._cuda
        if versions != self._noted:
            self._noted = versions
            self._recorder.log.note(Note.VERSIONS, versions)
