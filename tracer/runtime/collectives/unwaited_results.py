"""Knows the memory that asynchronous collectives may be writing, until the program waits for them.

A program that overlaps communication by hand lets such a collective run on past the end of a
backward pass or of a module's call. What a reading found there would depend on timing.
"""

import bisect
from typing import NamedTuple

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint.readable import extent_of, is_readable
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, locate_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# The program need not use these where they are read. It does use the others, such as an applied
# gradient, so a race on those is its own and belongs in the trace.
_ROLES_READ_IN_PASSING = frozenset(
    {
        *(Role.WEIGHT, Role.BUFFER, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER),
        *(Role.INPUT, Role.SAMPLE, Role.OUTPUT, Role.INNER_INPUT, Role.INNER_OUTPUT),
        *(Role.CARRIED_GRADIENT, Role.GRADIENT),
    }
)
# A result may be waited for in the next step. A handle that is still kept after that is of a call
# that something else has completed, such as a barrier.
_MAX_STEPS_IN_FLIGHT = 1


class _Write(NamedTuple):
    step: int
    results: list[NamedTensor]


class UnwaitedResults:
    """The results of the Works that the program holds, and has not waited for."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._writes: IdentityMap[dist.Work, _Write] = IdentityMap()
        recorder.hooks.is_being_written.append(self._overlaps)

    def add(self, work: dist.Work, results: list[NamedTensor]) -> None:
        """Note the tensors that a Work writes."""
        self._writes[work] = _Write(self._recorder.step, results)

    def release(self, work: dist.Work) -> None:
        """Note that the program has waited for a Work."""
        self._writes.discard(work)

    def _overlaps(self, role: Role, tensors: TensorList) -> bool:
        if not self._writes or role not in _ROLES_READ_IN_PASSING:
            return False
        results: list[NamedTensor] = []
        for work, write in self._writes.items():
            if self._recorder.step - write.step > _MAX_STEPS_IN_FLIGHT:
                self.release(work)
            else:
                results += write.results
        written = _address_ranges(results)
        if not written:
            return False
        # The results of collectives do not overlap, so their ends are in order too.
        ends = [end for _, end in written]
        for start, end in _address_ranges(locate_pieces(tensors)):
            following = bisect.bisect_right(ends, start)
            if following < len(written) and written[following][0] < end:
                return True
        return False


def _address_ranges(tensors: list[NamedTensor]) -> list[tuple[int, int]]:
    """Return where each tensor's memory starts and ends, in ascending order."""
    ranges = []
    with MetadataUnobserved():
        for named in tensors:
            tensor = named.tensor
            if tensor.layout is torch.strided and tensor.numel() and is_readable(tensor):
                start = tensor.data_ptr()
                ranges.append((start, start + extent_of(tensor) * tensor.itemsize))
    return sorted(ranges)
