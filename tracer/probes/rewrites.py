"""Records a program that adds or copies into its trained weights right after an update.

That is what updating an average does, if the average is only another name for those weights. The
values hardly change then, so fingerprints cannot show it.

The methods of `Tensor` are wrapped only from one of the first updates to the next forward pass, and
only if something else holds the weights' memory, or they were written after an earlier update.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._tracer.fingerprint.readable import memory_of
from ranktrace._tracer.format.event_details import RewrittenDetails
from ranktrace._tracer.format.fingerprint import hashes_in
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.patching import Observation, TemporaryPatch, observed
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import is_memory_shared, times_written

# Some averages are updated only in every tenth step.
_STEPS_WATCHED = 11
# What an average is computed with. Clipping and normalising use other methods.
_METHODS = ("lerp_", "copy_", "mul_", "add_", "sub_", "__imul__", "__iadd__", "__isub__")


def install(recorder: Recorder) -> None:
    """Subscribe to the recorder's hooks."""
    probe = _RewriteProbe(recorder)
    recorder.hooks.on_trace_opened.append(probe.reset)
    recorder.hooks.on_step_end.append(probe.begin)
    recorder.hooks.on_read.append(probe.on_read)
    recorder.hooks.on_exit.append(probe.end)


class _RewriteProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._patches = [
            TemporaryPatch(torch.Tensor, name, functools.partial(self._observed, name))
            for name in _METHODS
        ]
        self.reset()

    def reset(self) -> None:
        self._is_done = False
        self._was_written = False
        # By model: its weights after an update, and then at its next forward pass.
        self._readings: dict[str, list[FingerprintRows]] = {}
        self._versions: list[int] | None = None  # after the update, while the watch lasts
        self._weights: dict[tuple[int, ...], tuple[str, str]] = {}  # model and name, by memory
        self._writes: dict[str, tuple[RewrittenDetails, Stack]] = {}  # by model
        for patch in self._patches:
            patch.undo()

    def begin(self) -> None:
        self.end()
        self._is_done = self._is_done or self._recorder.step > _STEPS_WATCHED
        if self._is_done or self._recorder.is_muted:
            return
        samples = self._samples()
        self._versions = list(map(times_written, samples))
        if not self._was_written and not any(map(is_memory_shared, samples)):
            return
        for named in self._trainable():
            if memory := memory_of(named.tensor):
                self._weights[memory] = (named.owner, named.name)
        for patch in self._patches:
            patch.apply()

    def on_read(
        self, _event: int, role: Role, _tensors: TensorList, fingerprints: list[FingerprintRows]
    ) -> None:
        if self._is_done:
            return
        if role in (Role.WEIGHT, Role.LOSS, Role.APPLIED_GRADIENT):
            self.end()
        for rows in fingerprints:
            owner = rows.heading.owner
            if role is Role.UPDATED_WEIGHT:
                if _have_changed(self._readings.get(owner, [])):
                    self._was_written = True
                self._readings[owner] = [rows]
            elif role is Role.WEIGHT and len(self._readings.get(owner, ())) == 1:
                self._readings[owner].append(rows)

    def end(self) -> None:
        if self._versions is None:
            return
        for patch in self._patches:
            patch.undo()
        self._was_written = self._versions != list(map(times_written, self._samples()))
        for model, (details, stack) in self._writes.items():
            self._recorder.event(Kind.REWRITTEN, model, details, stack=stack)
            self._is_done = True
        self._versions = None
        self._weights = {}
        self._writes = {}

    def _trainable(self) -> list[NamedTensor]:
        parameters = self._recorder.catalog.all_parameters()
        return [named for named in parameters if named.tensor.requires_grad]

    def _samples(self) -> list[torch.Tensor]:
        """Return a trainable parameter of each model, to stand for all."""
        samples = []
        for model in self._recorder.catalog.models():
            for tensor in self._recorder.catalog.parameters(model).tensors:
                if tensor.requires_grad and memory_of(tensor):
                    samples.append(tensor)
                    break
        return samples

    def _observed(self, method: str, original: Callable[..., Any]) -> Callable[..., Any]:
        probe = functools.partial(self._note_write, method)
        return observed(self._recorder, original, probe, commit=False)

    def _note_write(self, method: str, tensor: torch.Tensor, /, *_: Any, **__: Any) -> Observation:
        if key := self._weights.get(memory_of(tensor)):
            model, name = key
            if model not in self._writes:
                self._writes[model] = (RewrittenDetails(names=[], methods=[]), current_stack())
            details, _stack = self._writes[model]
            if name not in details["names"]:
                details["names"].append(name)
            if method not in details["methods"]:
                details["methods"].append(method)
        yield from ()


def _have_changed(readings: list[FingerprintRows]) -> bool:
    """Return whether updated weights changed again, which `.data` hides from their counters."""
    if len(readings) < 2 or not all(rows.ready() for rows in readings):
        return False
    updated, found = (set(hashes_in(rows.result()[0])) for rows in readings)
    return not updated <= found
