"""Records the metric by which Lightning's ModelCheckpoint and EarlyStopping decide on each rank.

It also tells where a checkpoint goes, since Lightning gives `torch.save` only a buffer.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.format.event_details import DecisionDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.checkpoints.saved_tensors import announce_save
from ranktrace._tracer.runtime.patching import Observation, intercept, remember_origins
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor

MODULE = "lightning.pytorch"

# A program may put the step into its metrics' names.
_MAX_METRIC_NAMES = 1024


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the methods that are given the monitored value, and the lines that log metrics."""
    probe = _DecisionProbe(recorder)
    checkpoint = module.callbacks.ModelCheckpoint
    early_stopping = module.callbacks.EarlyStopping
    remember_origins(recorder, checkpoint, early_stopping)
    intercept(recorder, module.LightningModule, "log", probe.log, commit=False)
    intercept(recorder, checkpoint, "check_monitor_top_k", probe.rank_checkpoint)
    intercept(recorder, early_stopping, "_evaluate_stopping_criteria", probe.decide)
    recorder.hooks.on_trace_opened.append(probe.forget_lines)
    intercept(recorder, module.Trainer, "save_checkpoint", functools.partial(_save, recorder))


def _save(
    recorder: Recorder, _trainer: object, /, filepath: Any = None, *_args: Any, **_kwargs: Any
) -> Observation:
    announce_save(recorder, "Trainer.save_checkpoint", filepath)
    yield from ()


class _DecisionProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._logged_at: dict[str, Stack] = {}

    def forget_lines(self) -> None:
        self._logged_at.clear()

    def log(self, _module: object, /, name: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
        is_new = isinstance(name, str) and name not in self._logged_at
        if is_new and len(self._logged_at) < _MAX_METRIC_NAMES:
            self._logged_at[name] = current_stack()
        yield from ()

    def rank_checkpoint(self, callback: Any, /, trainer: Any, current: Any = None) -> Observation:
        if callback.save_top_k != -1:  # which keeps every checkpoint, whatever its metric
            yield from self.decide(callback, current)

    def decide(self, callback: Any, /, current: Any) -> Observation:
        if not isinstance(current, torch.Tensor):
            return
        recorder = self._recorder
        name = str(callback.monitor)
        # Lightning adds a suffix to a metric that is logged both for steps and for epochs.
        logged = name.removesuffix("_epoch").removesuffix("_step")
        stack = self._logged_at.get(name) or self._logged_at.get(logged)
        if stack and recorder.is_first_time((Kind.METRIC, name)):
            recorder.event(Kind.METRIC, name, stack=stack)
        details: DecisionDetails = {"metric": name}
        label = recorder.labels.of(callback)
        event = recorder.event(Kind.DECISION, label, details, stack=recorder.origins.get(callback))
        recorder.read(event, Role.METRIC, [NamedTensor(name, current)])
        yield from ()
