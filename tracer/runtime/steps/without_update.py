"""Tells the step counter of steps that end without an optimizer's update.

The analyzer finds them by fingerprints. Those may still be on a device here, so dropped gradients
are told by the tensors' identities and version counters.
"""

import functools
import weakref
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.format.step_boundaries import DiscardedBackward
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import times_written

_CHANGE_GRADIENTS = (Kind.CLIP, Kind.FRAMEWORK_CLIP, Kind.UNSCALE, Kind.COLLECTIVE)


class ChangedWeights:
    """For a loop without an optimizer: whether each forward pass finds other weights."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()
        recorder.on_trace_opened.append(self.reset)
        recorder.on_read.append(self._read)

    def reset(self) -> None:
        self._waiting: deque[tuple[int, FingerprintRows]] = (
            deque()
        )  # with the backward passes before it
        self._fingerprints: dict[tuple[str, str], bytes] = {}

    def _read(
        self, _event: int, role: Role, _tensors: TensorList, samples: list[FingerprintRows]
    ) -> None:
        counter = self._recorder.counter
        if role is not Role.WEIGHT or counter.updates:
            return
        if self._recorder.enclosing(Kind.OPTIMIZER_STEP):  # L-BFGS moves them between closures
            return
        self._waiting.extend((counter.backwards, sample) for sample in samples)
        while self._waiting and self._waiting[0][1].ready():
            backwards, sample = self._waiting.popleft()
            key = sample.heading.owner, sample.heading.replicas
            rows, _ = sample.result()
            counter.weights_read(backwards, have_changed=self._fingerprints.get(key, rows) != rows)
            self._fingerprints[key] = rows


class _Watched:
    """A parameter and its gradient, as a backward pass left them."""

    def __init__(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        self._parameter, self._gradient = weakref.ref(parameter), weakref.ref(gradient)
        self._parameter_version = times_written(parameter)
        self.accept_changes()

    def accept_changes(self) -> None:
        gradient = self._gradient()
        self._gradient_version = -1 if gradient is None else times_written(gradient)

    @property
    def has_gradient(self) -> bool:
        parameter = self._parameter()
        return parameter is not None and parameter.grad is not None

    @property
    def has_moved(self) -> bool:
        parameter = self._parameter()
        return parameter is not None and times_written(parameter) != self._parameter_version

    @property
    def was_written_in_place(self) -> bool:
        gradient = self._gradient()
        return gradient is not None and times_written(gradient) != self._gradient_version

    @property
    def has_same_gradient(self) -> bool:
        parameter, gradient = self._parameter(), self._gradient()
        if parameter is None or gradient is None:
            return False
        return parameter.grad is gradient and not self.was_written_in_place


@dataclass
class _Backward:
    site: Stack
    watched: list[_Watched]
    first_input: "weakref.ref[torch.Tensor] | None"
    counts: dict[Kind, int]  # of events, when it returned
    updates: int  # before it


class _Candidate(NamedTuple):
    site: Stack
    stays_on_batch: bool


class DroppedGradients:
    """Counts the backward passes whose gradients were cleared before a new batch."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()
        recorder.on_trace_opened.append(self.reset)
        recorder.on_read.append(self._read)
        self._release_before_swaps()

    def reset(self) -> None:
        self.reaches_inputs: dict[Stack, bool] = {}  # of the graphs that were described
        self._last: _Backward | None = None
        self._first_input: weakref.ref[torch.Tensor] | None = None  # since the last backward
        self._candidates: Counter[_Candidate] = Counter()  # since the last update
        self._batches_before_step = 0
        self._last_step_had_some = True

    def _release_before_swaps(self) -> None:
        """`swap_tensors`, which `Module.to` calls for a DTensor, refuses weakly referenced tensors.

        This is no probe, because it must also run when nothing is recorded any more.
        """
        swap_tensors: Any = torch.utils.swap_tensors

        @functools.wraps(swap_tensors)
        def release_and_swap(*args: Any, **kwargs: Any) -> Any:
            self._first_input = None
            if last := self._last:
                last.watched, last.first_input = [], None
            return swap_tensors(*args, **kwargs)

        vars(torch.utils)["swap_tensors"] = release_and_swap

    def begin_backward(self, span: Span) -> None:
        recorder, last = self._recorder, self._last
        if last is None:
            return
        if last.updates != recorder.counter.updates:
            self._last_step_had_some = bool(self._candidates) or last.updates == 0
            self._candidates.clear()
            self._batches_before_step = last.counts[Kind.BATCH]
        elif recorder.counter.trains_by_hand:
            self._candidates.clear()
        elif self._was_dropped(last):
            has_loader = last.counts[Kind.BATCH] > self._batches_before_step
            has_new_batch = self._has_happened(last, Kind.BATCH)
            if has_new_batch or self._has_new_input(last):
                self._candidates[_Candidate(last.site, has_loader and not has_new_batch)] += 1
        if self._candidates and recorder.counter.has_optimizer:
            self._count(applied_at=span.stack)

    def end_backward(self, span: Span, gradients: TensorList) -> None:
        recorder = self._recorder
        watched = []
        if gradients and not recorder.pauses and not recorder.enclosing(Kind.OPTIMIZER_STEP):
            for at in (0, -1):
                watched.append(_Watched(gradients.parameters[at], gradients.tensors[at]))
        kinds = (Kind.BATCH, Kind.ZERO_GRAD, *_CHANGE_GRADIENTS)
        counts = {kind: recorder.counts[kind, Phase.BEGIN] for kind in kinds}
        updates = recorder.counter.updates
        self._last = _Backward(span.stack, watched, self._first_input, counts, updates)
        self._first_input = None

    def _read(
        self, _event: int, role: Role, tensors: TensorList, _samples: list[FingerprintRows]
    ) -> None:
        if role is Role.INPUT and self._first_input is None and torch.is_grad_enabled():
            self._first_input = weakref.ref(tensors.tensors[0])
        elif role is Role.GRADIENT_NORM and self._last:  # clipping has returned
            for each in self._last.watched:
                each.accept_changes()
            self._last.counts[Kind.CLIP] = self._recorder.counts[Kind.CLIP, Phase.BEGIN]
        elif role is Role.APPLIED_GRADIENT and self._candidates and self._were_kept_aside():
            self._recorder.counter.set_dropped(0)

    def _were_kept_aside(self) -> bool:
        """Gradients that are combined by hand, as in PCGrad, are cleared in every step."""
        last = self._last
        return last is not None and self._last_step_had_some and self._was_changed_by_hand(last)

    def _count(self, applied_at: Stack) -> None:
        counter, steps = self._recorder.counter, 0
        for (site, stays_on_batch), count in self._candidates.items():
            if site != applied_at and self._last_step_had_some:
                continue  # a regular part of a step, such as SAM's first pass
            dropped = DiscardedBackward(
                is_like_applied=site == applied_at,
                reaches_inputs=self.reaches_inputs.get(site),
                stays_on_batch=stays_on_batch,
                is_before_training=not counter.updates,
            )
            if dropped.may_end_a_step():
                steps += count
        counter.set_dropped(steps)

    def _was_dropped(self, last: _Backward) -> bool:
        if not last.watched or any(each.has_moved for each in last.watched):
            return False
        is_cleared = self._has_happened(last, Kind.ZERO_GRAD)
        if self._recorder.enclosing(Kind.FRAMEWORK_BACKWARD) and not is_cleared:
            return False  # it may accumulate somewhere else than in `.grad`
        if not any(each.has_gradient for each in last.watched):
            return True
        if not all(each.was_written_in_place for each in last.watched):
            return False
        return is_cleared or not self._has_happened(last, *_CHANGE_GRADIENTS)

    def _was_changed_by_hand(self, last: _Backward) -> bool:
        if not last.watched or any(each.has_same_gradient for each in last.watched):
            return False
        return not self._has_happened(last, *_CHANGE_GRADIENTS)

    def _has_new_input(self, last: _Backward) -> bool:
        if last.first_input is None:
            return True
        if self._first_input is None:  # a second backward through one forward
            return False
        earlier = last.first_input()
        return earlier is None or earlier is not self._first_input()

    def _has_happened(self, last: _Backward, *kinds: Kind) -> bool:
        return any(self._recorder.counts[kind, Phase.BEGIN] > last.counts[kind] for kind in kinds)
