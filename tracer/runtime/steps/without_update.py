"""Tells the step counter of steps that end without an optimizer's update.

There are two kinds: a loop that changes the weights by hand, and a step whose gradients are
dropped, as when the loss is not finite. The analyzer finds both by fingerprints. Those may still be
on a device here, so dropped gradients are told by the tensors' identities and version counters.
"""

import weakref
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ranktrace._tracer.format.fingerprint import hashes_in
from ranktrace._tracer.format.step_boundaries import UnappliedBackward
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.models.main_gradients import gradient_of
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.swapping import before_swaps
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import times_written

# Calls that legitimately change gradients in place after a backward pass.
_GRADIENT_EDITS = (Kind.CLIP, Kind.FRAMEWORK_CLIP, Kind.UNSCALE, Kind.COLLECTIVE)
_COUNTED_KINDS = (Kind.BATCH, Kind.ZERO_GRAD, *_GRADIENT_EDITS)


class ManualUpdateDetector:
    """Tells the counter whether each forward pass finds other weights, until an optimizer steps."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()
        recorder.hooks.on_trace_opened.append(self.reset)
        recorder.hooks.on_read.append(self._on_read)

    def reset(self) -> None:
        """Forget all readings, for a new trace."""
        # Each reading of weights, with the number of backward passes before it.
        self._pending: deque[tuple[int, FingerprintRows]] = deque()
        self._last_rows: dict[tuple[str, str], bytes] = {}  # by owner and replicas

    def _on_read(
        self, _event: int, role: Role, _tensors: TensorList, fingerprints: list[FingerprintRows]
    ) -> None:
        counter = self._recorder.counter
        if role is not Role.WEIGHT or counter.updates:
            return
        if self._recorder.enclosing(Kind.OPTIMIZER_STEP):  # L-BFGS moves them between closures
            return
        self._pending.extend((counter.backwards, reading) for reading in fingerprints)
        while self._pending and self._pending[0][1].ready():
            backwards, reading = self._pending.popleft()
            key = (reading.heading.owner, reading.heading.replicas)
            # Not whole rows: a norm's last bits change when a device's kernel takes over.
            rows = hashes_in(reading.result()[0]).tobytes()
            counter.weights_read(backwards, have_changed=self._last_rows.get(key, rows) != rows)
            self._last_rows[key] = rows


class _WatchedGradient:
    """A parameter and its gradient, as a backward pass left them. Both are held weakly."""

    def __init__(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._gradient = weakref.ref(gradient)
        self._parameter_version = times_written(parameter)
        self.accept_changes()

    def accept_changes(self) -> None:
        gradient = self._gradient()
        self._gradient_version = -1 if gradient is None else times_written(gradient)

    @property
    def has_gradient(self) -> bool:
        parameter = self._parameter()
        return parameter is not None and gradient_of(parameter) is not None

    @property
    def parameter_was_written(self) -> bool:
        parameter = self._parameter()
        return parameter is not None and times_written(parameter) != self._parameter_version

    @property
    def gradient_was_written(self) -> bool:
        gradient = self._gradient()
        return gradient is not None and times_written(gradient) != self._gradient_version

    @property
    def has_same_gradient(self) -> bool:
        parameter = self._parameter()
        gradient = self._gradient()
        if parameter is None or gradient is None:
            return False
        return gradient_of(parameter) is gradient and not self.gradient_was_written


@dataclass
class _FinishedBackward:
    site: Stack
    watched: list[_WatchedGradient]  # the first and the last gradient stand for all
    first_input: "weakref.ref[torch.Tensor] | None"  # of the forward passes before it
    counts: dict[Kind, int]  # of events, when it returned
    updates: int  # before it


class _Drop(NamedTuple):
    """A backward pass whose gradients were cleared without an update."""

    site: Stack
    stays_on_batch: bool  # the next backward pass uses the same batch of the loader


class DroppedGradientDetector:
    """Tells the counter of backward passes whose gradients were cleared before a new batch."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()
        recorder.hooks.on_trace_opened.append(self.reset)
        recorder.hooks.on_read.append(self._on_read)
        before_swaps(self._release)

    def reset(self) -> None:
        """Forget all backward passes, for a new trace."""
        # By the site of a backward pass whose graph was described: whether it reaches the inputs.
        self.reaches_inputs: dict[Stack, bool] = {}
        self._last: _FinishedBackward | None = None
        self._first_input: weakref.ref[torch.Tensor] | None = None  # since the last backward
        self._drops: Counter[_Drop] = Counter()  # since the last update
        self._batches_before_step = 0
        self._previous_step_had_drops = True

    def begin_backward(self, span: Span) -> None:
        """Work out what has become of the previous backward pass's gradients."""
        counter = self._recorder.counter
        last = self._last
        if last is None:
            return
        if last.updates != counter.updates:
            self._previous_step_had_drops = bool(self._drops) or last.updates == 0
            self._drops.clear()
            self._batches_before_step = last.counts[Kind.BATCH]
        elif counter.updates_manually:
            self._drops.clear()
        elif self._was_dropped(last):
            has_loader = last.counts[Kind.BATCH] > self._batches_before_step
            has_new_batch = self._happened_since(last, Kind.BATCH)
            if has_new_batch or self._has_new_input(last):
                self._drops[_Drop(last.site, stays_on_batch=has_loader and not has_new_batch)] += 1
        if self._drops and counter.has_optimizer:
            counter.set_dropped(self._count_dropped_steps(applied_at=span.stack))

    def end_backward(self, span: Span, gradients: TensorList) -> None:
        """Remember the gradients that a backward pass has left."""
        recorder = self._recorder
        watched = []
        if gradients and not recorder.pauses and not recorder.enclosing(Kind.OPTIMIZER_STEP):
            for end in (0, -1):
                watched.append(_WatchedGradient(gradients.parameters[end], gradients.tensors[end]))
        counts = {kind: recorder.counts[kind, Phase.BEGIN] for kind in _COUNTED_KINDS}
        updates = recorder.counter.updates
        self._last = _FinishedBackward(span.stack, watched, self._first_input, counts, updates)
        self._first_input = None

    def _release(self, _swapped: list[torch.Tensor]) -> None:
        self._first_input = None
        if last := self._last:
            last.watched = []
            last.first_input = None

    def _on_read(
        self, _event: int, role: Role, tensors: TensorList, _fingerprints: list[FingerprintRows]
    ) -> None:
        if role is Role.INPUT and self._first_input is None and torch.is_grad_enabled():
            self._first_input = weakref.ref(tensors.tensors[0])
        elif role is Role.GRADIENT_NORM and self._last:  # clipping has returned
            for watched in self._last.watched:
                watched.accept_changes()
            self._last.counts[Kind.CLIP] = self._recorder.counts[Kind.CLIP, Phase.BEGIN]
        elif role is Role.APPLIED_GRADIENT and self._drops and self._were_combined_manually():
            self._recorder.counter.set_dropped(0)

    def _count_dropped_steps(self, applied_at: Stack) -> int:
        steps = 0
        for (site, stays_on_batch), count in self._drops.items():
            if site != applied_at and self._previous_step_had_drops:
                continue  # a regular part of a step, such as SAM's first pass
            backward = UnappliedBackward(
                is_like_applied=site == applied_at,
                reaches_inputs=self.reaches_inputs.get(site),
                stays_on_batch=stays_on_batch,
                is_before_training=not self._recorder.counter.updates,
            )
            if backward.may_end_a_step():
                steps += count
        return steps

    def _was_dropped(self, last: _FinishedBackward) -> bool:
        if not last.watched or any(watched.parameter_was_written for watched in last.watched):
            return False
        is_cleared = self._happened_since(last, Kind.ZERO_GRAD)
        if self._recorder.enclosing(Kind.FRAMEWORK_BACKWARD) and not is_cleared:
            return False  # the framework may accumulate somewhere else than in `.grad`
        if not any(watched.has_gradient for watched in last.watched):
            return True
        if not all(watched.gradient_was_written for watched in last.watched):
            return False
        return is_cleared or not self._happened_since(last, *_GRADIENT_EDITS)

    def _were_combined_manually(self) -> bool:
        """Return whether the cleared gradients were in fact saved and applied, as in PCGrad.

        Such a program clears gradients in every step, and then writes the last ones itself.
        """
        last = self._last
        if last is None or not self._previous_step_had_drops:
            return False
        if not last.watched or any(watched.has_same_gradient for watched in last.watched):
            return False
        return not self._happened_since(last, *_GRADIENT_EDITS)

    def _has_new_input(self, last: _FinishedBackward) -> bool:
        if last.first_input is None:
            return True
        if self._first_input is None:  # a second backward through one forward
            return False
        earlier = last.first_input()
        return earlier is None or earlier is not self._first_input()

    def _happened_since(self, last: _FinishedBackward, *kinds: Kind) -> bool:
        return any(self._recorder.counts[kind, Phase.BEGIN] > last.counts[kind] for kind in kinds)
