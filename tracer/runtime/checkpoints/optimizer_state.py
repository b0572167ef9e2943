"""Reads an optimizer's parameters and state when it is saved, and when training resumes with it.

Comparing the two shows whether each parameter got back its own value and its own state. The second
reading waits for the optimizer's next step, since the weights may be loaded after the optimizer.
"""

from collections import Counter
from typing import Any

import torch

from ranktrace._tracer.format.event_details import OptimizerStateDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer, parameters_of
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor

# Some programs call `state_dict()` in every step, only to print the rate. So one line is read this
# often at most, until something is saved again.
_MAX_READINGS_WITHOUT_A_SAVE = 16


class OptimizerStateReader:
    """Records the events `optimizer_state`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._loaded: IdentityMap[object, bool] = IdentityMap()  # true until its next step
        self._awaits_a_step = False
        self._gave_empty_state: IdentityMap[object, bool] = IdentityMap()
        self._readings: Counter[tuple[str, Stack]] = Counter()  # since the last save
        self._saves = 0
        recorder.hooks.before_commit.append(self._read_if_resuming)
        recorder.hooks.on_trace_opened.append(self._readings.clear)

    def state_dict(self, optimizer: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
        """Observe `Optimizer.state_dict`."""
        yield
        recorder = self._recorder
        if is_wrapper_optimizer(optimizer):
            return
        self._gave_empty_state[optimizer] = not optimizer.state
        if not recorder.counts[Kind.OPTIMIZER_STEP, Phase.BEGIN] or recorder.innermost():
            return
        saves = recorder.counts[Kind.SAVE_TENSORS, Phase.INSTANT]
        if saves != self._saves:
            self._saves = saves
            self._readings.clear()
        caller = (recorder.labels.of(optimizer), current_stack())
        self._readings[caller] += 1
        if self._readings[caller] <= _MAX_READINGS_WITHOUT_A_SAVE:
            self._read(optimizer, restored=False)

    def note_load(self, optimizer: Any) -> None:
        """Have an optimizer read at its next step, if this is the first state that it is given."""
        if is_wrapper_optimizer(optimizer):
            return
        if self._gave_empty_state.get(optimizer) and not optimizer.state:
            # Frameworks give a new optimizer its own state back, to move it to a device.
            self._gave_empty_state[optimizer] = False
        elif self._loaded.get(optimizer) is None:  # later loads are rollbacks
            self._loaded[optimizer] = True
            self._awaits_a_step = True

    def _read_if_resuming(self) -> None:
        """This runs when the probe of `step` has opened its span, and so before the update."""
        if not self._awaits_a_step:
            return
        span = self._recorder.innermost()
        if span is None or span.kind != Kind.OPTIMIZER_STEP:
            return
        self._awaits_a_step = False
        for optimizer, is_waiting in self._loaded.items():
            if is_waiting and self._recorder.labels.of(optimizer) == span.subject:
                self._loaded[optimizer] = False
                self._read(optimizer, restored=True)
            elif is_waiting:
                self._awaits_a_step = True

    def _read(self, optimizer: Any, *, restored: bool) -> None:
        recorder = self._recorder
        if recorder.is_muted or recorder.pauses:
            return
        label = recorder.labels.of(optimizer)
        parameters = list(parameters_of(recorder, label, optimizer))
        states = []
        for parameter in parameters:
            state = first_state_tensor(optimizer.state.get(parameter.tensor))
            if state is not None and state.shape == parameter.tensor.shape:
                states.append(parameter._replace(tensor=state, parameter=parameter.tensor))
            elif state is not None:
                states.append(NamedTensor(parameter.name, state, parameter.owner))
        details: OptimizerStateDetails = {"restored": restored}
        event = recorder.event(Kind.OPTIMIZER_STATE, label, details)
        for role, tensors in (Role.OPTIMIZER_PARAMETER, parameters), (Role.OPTIMIZER_STATE, states):
            _, fingerprints = take_fingerprints(tensors)
            recorder.add_fingerprints(event, role, fingerprints)


def first_state_tensor(state: Any) -> torch.Tensor | None:
    """Return the one tensor by which a parameter's state is recognised, such as `exp_avg`.

    Loading may reorder the keys, so it is the first by name. Counters are the same for all
    parameters, and so a scalar is taken only if the state has nothing else.
    """
    if not isinstance(state, dict):
        return None
    tensors = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and key != "step":
            tensors[value.dim() == 0, str(key)] = value
    return tensors[min(tensors)] if tensors else None
