"""Collects the calls that are made while a CUDA graph is captured, in place of the trace.

It also works out which of their tensors a replay can read. Nothing can be read in the middle of a
graph, so a tensor must have the call's values either before the whole graph or after it.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.graphs.readings import CapturedReading
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.tensors import times_written

# What a replay does again. Other events, such as a scheduler's step, happen on the host and once.
_CAPTURED_KINDS = frozenset(
    {
        Kind.FORWARD,
        Kind.BACKWARD,
        Kind.AUTOGRAD_GRAD,
        Kind.GRAPH,
        Kind.FRAMEWORK_BACKWARD,
        Kind.OPTIMIZER_STEP,
        Kind.ZERO_GRAD,
        Kind.CLIP,
        Kind.FRAMEWORK_CLIP,
        Kind.SCALE_LOSS,
        Kind.UNSCALE,
        Kind.SCALER_STEP,
        Kind.SCALER_UPDATE,
        Kind.COLLECTIVE,
        Kind.NO_SYNC,
        Kind.DDP_FORWARD,
        Kind.LOG,
        Kind.STEP_MARK,
    }
)
# Fused kernels and collectives write tensors without counting it in their versions. So the calls
# say what is written too: the tensors of these roles, and the gradients by these kinds of call.
_WRITTEN_ROLES = (Role.GRADIENT, Role.UPDATED_WEIGHT)
_GRADIENT_EDITS = (Kind.CLIP, Kind.FRAMEWORK_CLIP, Kind.UNSCALE, Kind.SCALER_STEP, Kind.ZERO_GRAD)
_IN_PLACE_REDUCTIONS = ("all_reduce", "reduce")

# Captured events are numbered downwards, so that none is taken for an event of the trace.
_numbers = itertools.count(NO_EVENT - 1, -1)


@dataclass(eq=False)
class CapturedEvent:
    """The arguments of one call of `Recorder.emit`."""

    number: int
    kind: Kind
    phase: Phase
    subject: str
    details: dict[str, Any]
    stack: Stack
    link: int
    parents: tuple[int, ...]  # the captured calls around it, outermost first
    is_repeated: bool = True  # or else it is written at the first replay only
    reads_weights: bool = False  # its model's weights are still as they were before the graph
    device: torch.device | None = None  # of a collective's tensors


class PostponedCount(NamedTuple):
    """A call of the step counter. It is told whether the recording is paused."""

    call: int  # inside which it was made, or NO_EVENT
    apply: Callable[[bool], None]


CapturedItem = CapturedEvent | CapturedReading | PostponedCount


class GraphCapture:
    """One capture in progress. The recorder hands it the events and readings that it `takes`."""

    def __init__(self, gradients: TensorList) -> None:
        """`gradients` are those that exist as the capture begins."""
        self.items: list[CapturedItem] = []
        self.calls: dict[int, CapturedEvent] = {}  # by number
        self.counts: Counter[tuple[str, int]] = Counter()  # of its events, by kind and phase
        self._thread = threading.get_ident()
        self._readings: dict[tuple[int, Role], CapturedReading] = {}
        self._written_storages: set[int] = set()
        self._first_versions = {id(each): times_written(each) for each in gradients.tensors}

    def takes(self, kind: Kind, link: int) -> bool:
        """Return whether an event of this thread is a part of the graph."""
        if link != NO_EVENT:  # the end of a call, or the wait for it
            return link in self.calls
        is_capturing_thread = threading.get_ident() == self._thread or inside_autograd_engine()
        return is_capturing_thread and kind in _CAPTURED_KINDS

    def add_event(
        self,
        kind: Kind,
        phase: Phase,
        subject: str,
        details: Any,
        stack: Stack,
        link: int,
        parent: int,
    ) -> int:
        """Keep an event, and return its number."""
        parents: tuple[int, ...] = ()
        if parent in self.calls:
            parents = (*self.calls[parent].parents, parent)
        number = next(_numbers)
        event = CapturedEvent(
            number, kind, phase, subject, dict(details or {}), stack, link, parents
        )
        self.items.append(event)
        self.counts[kind, phase] += 1
        if phase == Phase.END:
            self._note_end(kind)
            return number
        self.calls[number] = event
        if kind == Kind.GRAPH or (kind == Kind.COLLECTIVE and subject == "barrier"):
            event.is_repeated = False
        if kind in (Kind.FORWARD, Kind.BACKWARD):
            event.reads_weights = not self.counts[Kind.OPTIMIZER_STEP, Phase.END]
        return number

    def add_reading(self, number: int, role: Role, tensors: Iterable[NamedTensor]) -> None:
        """Keep what a probe would have fingerprinted at a captured call."""
        call = self.calls.get(number)
        listed = TensorList.of(tensors)
        if call is None or not listed:
            return
        reading = CapturedReading(number, role, listed)
        if call.kind == Kind.COLLECTIVE:
            self._note_payload(call, reading, listed.tensors[0])
            return
        if role is Role.CARRIED_GRADIENT:
            reading.is_read_before = self._are_as_at_first(reading, listed)
        elif role is Role.LOSS_SCALE and call.kind == Kind.SCALE_LOSS:
            reading.is_read_before = self._written_storages.isdisjoint(reading.storages)
        if role in _WRITTEN_ROLES or call.kind == Kind.SCALER_UPDATE:
            self._note_write(reading.storages)
        # A later reading replaces an earlier one, as when a closure makes the gradients.
        if earlier := self._readings.get((number, role)):
            self.items.remove(earlier)
        self._readings[number, role] = reading
        self.items.append(reading)

    def end(self) -> None:
        """Settle which readings a replay can take. No tensor is kept alive afterwards."""
        for reading in self._readings.values():
            reading.end_capture()

    def _note_payload(
        self, call: CapturedEvent, reading: CapturedReading, first: torch.Tensor
    ) -> None:
        """Payloads are not read: few last until the graph ends, and rules judge them together."""
        if first.is_cpu:  # it has really run, and no replay runs it again
            call.is_repeated = False
            return
        call.device = first.device
        if reading.role is Role.RECEIVED or call.subject in _IN_PLACE_REDUCTIONS:
            self._note_write(reading.storages)

    def _note_write(self, storages: set[int]) -> None:
        self._written_storages |= storages
        for reading in self._readings.values():
            if not reading.storages.isdisjoint(storages):
                reading.is_overwritten = True

    def _note_end(self, kind: Kind) -> None:
        overwritten = []
        if kind in _GRADIENT_EDITS:
            overwritten.append(Role.GRADIENT)
        # A fused optimizer unscales the gradients in place, unless the program has done so.
        is_unscaling = kind == Kind.SCALER_STEP and not self.counts[Kind.UNSCALE, Phase.END]
        if is_unscaling or kind == Kind.ZERO_GRAD:
            overwritten.append(Role.APPLIED_GRADIENT)
        if not overwritten:
            return
        for reading in self._readings.values():
            if reading.role in overwritten:
                reading.is_overwritten = True

    def _are_as_at_first(self, reading: CapturedReading, gradients: TensorList) -> bool:
        """Return whether nothing in the graph so far has made or written these gradients."""
        if not self._written_storages.isdisjoint(reading.storages):
            return False
        if any(self.counts[kind, Phase.END] for kind in _GRADIENT_EDITS):
            return False
        for gradient in gradients.tensors:
            if self._first_versions.get(id(gradient)) != times_written(gradient):
                return False
        return True
