"""Knows the memory that asynchronous collectives may be writing, until the program waits for them.

A program that overlaps communication by hand lets such a collective run on past the end of a
backward pass or of a module's call. What a reading found there would depend on timing.
"""

import bisect
from typing import NamedTuple

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint.readable import extent_of, is_readable
from ranktrace._tracer.format.event_details import GapDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, locate_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# No other reading shows these, so leaving one out is a gap.
_MODEL_ROLES = (Role.WEIGHT, Role.BUFFER, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER)
# These are left out as a whole, since a missing gradient would pass for one that was cleared. The
# local and the applied gradients are read all the same.
_GRADIENT_ROLES = (Role.CARRIED_GRADIENT, Role.GRADIENT)
# The program need not use these where they are read. It does use the others, such as an applied
# gradient, so a race on those is its own and belongs in the trace.
_ROLES_READ_IN_PASSING = frozenset(
    {
        *_MODEL_ROLES,
        *_GRADIENT_ROLES,
        *(Role.INPUT, Role.SAMPLE, Role.OUTPUT, Role.INNER_INPUT, Role.INNER_OUTPUT),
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

    def _overlaps(self, role: Role, tensors: TensorList) -> list[bool]:
        if not self._writes or role not in _ROLES_READ_IN_PASSING:
            return []
        written = _address_ranges(self._results_in_flight())
        if not written:
            return []
        # The results of collectives do not overlap, so their ends are in order too.
        ends = [end for _, end in written]
        mask = []
        for named in tensors:
            overlaps = False
            for start, end in _address_ranges(locate_pieces([named])):
                following = bisect.bisect_right(ends, start)
                overlaps |= following < len(written) and written[following][0] < end
            mask.append(overlaps)
        if not any(mask):
            return []
        if role in _GRADIENT_ROLES:
            return [True] * len(mask)
        if role in _MODEL_ROLES and self._recorder.is_first_time((Kind.GAP, __name__)):
            cause = "weights or buffers that a collective is still writing are not read"
            self._recorder.event(Kind.GAP, details=GapDetails(cause=cause, unread=Role.WEIGHT))
        return mask

    def _results_in_flight(self) -> list[NamedTensor]:
        results: list[NamedTensor] = []
        for work, write in self._writes.items():
            if self._recorder.step - write.step > _MAX_STEPS_IN_FLIGHT:
                self.release(work)
            else:
                results += write.results
        return results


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
