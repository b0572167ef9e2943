"""Adds to snapshots the state from which cuDNN draws the dropout between an RNN's layers."""

from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.runtime.framework_state import FrameworkState, framework_states
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.cudnn import rnn_dropout_state, set_rnn_dropout_state

MODULE = "torch.nn.modules.rnn"


def install(recorder: Recorder, _module: ModuleType) -> None:
    """Register the state. It is read only if a model has such an RNN on a GPU."""
    framework_states["cudnn rnn dropout"] = FrameworkState(_DropoutStates(recorder).read, _write)


class _DropoutStates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._is_watching = False
        self._last_rewind: int | None = None  # the step in which backward last set a generator

    def read(self) -> dict[str, torch.Tensor]:
        devices = self._devices()
        if devices and not self._is_watching:
            self._is_watching = True
            intercept(self._recorder, torch.cuda, "set_rng_state", self._note_rewind, commit=False)
        # After activation checkpointing cuDNN starts afresh from the generator, as in a replay.
        if self._last_rewind == self._recorder.step - 1:
            return {}
        states = {}
        for device in sorted(devices, key=str):
            state = rnn_dropout_state(device)
            if state is not None:
                states[str(device)] = state
        return states

    def _devices(self) -> set[torch.device]:
        # Reading the state launches kernels, which must not become part of the user's graph.
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return set()
        devices: set[torch.device] = set()
        for model in self._recorder.catalog.models():
            root = model.root()
            for layer in root.modules() if root is not None else ():
                if isinstance(layer, torch.nn.RNNBase) and layer.dropout:
                    devices.update(each.device for each in layer.parameters() if each.is_cuda)
        return devices

    def _note_rewind(self, *_args: Any, **_kwargs: Any) -> Observation:
        if self._recorder.backward is not None:
            self._last_rewind = self._recorder.step
        yield from ()


def _write(states: dict[str, torch.Tensor]) -> None:
    for name, state in states.items():
        set_rnn_dropout_state(torch.device(name), state)
