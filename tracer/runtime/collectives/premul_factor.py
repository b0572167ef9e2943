"""Finds the factor of a `premul_sum`, by which NCCL multiplies each rank's input before it adds.

FSDP2 reduces like that once it is given a divide factor. The dispatcher hands on the operation
without its factor. But a function such as `dist.all_reduce` puts the operation into an object of
options just before the call, and that is observed here.
"""

import threading
from typing import Any

from ranktrace._tracer.runtime.patching import Observation, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import premul_factor, reduction_options_classes


class PremulFactor(threading.local):
    """`latest` is the factor of the reduction that this thread has set up last, if a number."""

    latest: float | None = None

    def install(self, recorder: Recorder) -> None:
        """Observe the assignment of `reduceOp`, in each class of options."""
        for options in reduction_options_classes():
            attribute = vars(options)["reduceOp"]
            setter = observed(recorder, attribute.fset, self._set_operation, commit=False)
            options.reduceOp = property(attribute.fget, setter)

    def _set_operation(self, _options: object, operation: Any, /) -> Observation:
        self.latest = premul_factor(operation)
        yield from ()
