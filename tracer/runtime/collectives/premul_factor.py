"""Finds the factor of a `premul_sum`, by which NCCL multiplies each rank's input before it adds.

FSDP2 reduces like that once it is given a divide factor. The dispatcher hands on the operation
without its factor, so the methods of `ProcessGroup` above it are observed too.
"""

import threading
from typing import Any

import torch.distributed as dist

from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import premul_factor, reducing_methods


class PremulFactor(threading.local):
    """`value` is the factor of the call that this thread is in, if it has one that is a number."""

    value: float | None = None

    def install(self, recorder: Recorder) -> None:
        """Observe every method that takes a reduction."""
        for name in reducing_methods():
            intercept(recorder, dist.ProcessGroup, name, self._reduce, commit=False)

    def _reduce(self, _group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Observation:
        for argument in (*args, *kwargs.values()):
            factor = premul_factor(argument)
            if factor is not None:
                self.value = factor
                try:
                    yield
                finally:
                    self.value = None
                return
