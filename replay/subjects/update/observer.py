"""Follows every update of every optimizer, and hands over those of the replayed step.

The recorder has a span around each `step` of an `Optimizer`, and this looks at its open spans after
each probe. torch's own hooks would miss wrappers, and would run after the step has ended.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from ranktrace._replay.subjects.isolation import is_dense
from ranktrace._replay.subjects.update import samples
from ranktrace._replay.subjects.update.copying import shrunk_copy
from ranktrace._replay.subjects.update.observed import ObservedUpdate
from ranktrace._replay.subjects.update.optimizers import (
    is_torchs_own,
    local_part,
    parameters_of,
    plain_optimizers,
)
from ranktrace._replay.subjects.update.outer_state import GROUP, numbers_of
from ranktrace._replay.subjects.update.trials import OptimizerTrials
from ranktrace._replay.verify.experiment import CannotRun, Examine, Unobserved
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack, is_users_class
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer
from ranktrace._tracer.torch_private.dispatcher import modes_and_autocast_off

# Each parameter may have an optimizer of its own. Copies of one class all give the same answer.
_MAX_COPIES_OF_A_CLASS = 4
_COMPARED_ELEMENTS = 16  # of a weight, to see that an update goes on where the last one ended


def install(recorder: Recorder, examine: Examine) -> "UpdateObserver":
    """Follow updates from now on, since an optimizer must be copied before its first."""
    return UpdateObserver(recorder, examine)


@dataclass
class _History:
    """What is known of one optimizer from its earlier updates."""

    template: Any = None  # its copy from before the first
    obstacle: str = "enough optimizers of its class have been tried"  # why there is no template
    numbers: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # after the latest
    changed: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # those set between updates
    is_examined: bool = False


@dataclass
class _OpenUpdate:
    """An update that has begun."""

    update: ObservedUpdate
    span: Span[Any] | None
    backwards: int  # how many backward passes had ended when its weights were read
    is_wanted: bool
    has_closure: bool = False


class UpdateObserver:
    def __init__(self, recorder: Recorder, examine: Examine) -> None:
        self._recorder = recorder
        self._examine = examine
        self._is_observing = False
        self._histories: IdentityMap[Any, _History] = IdentityMap()
        self._open: list[_OpenUpdate] = []
        self._calls_seen = 0
        self._has_searched = False
        self._copied_classes: list[type] = []
        # By the id of an optimizer's last parameter: its first elements after an update that made
        # state from none, and the `states_lost` of that update.
        self._fresh_starts: dict[int, tuple[torch.Tensor, int]] = {}
        self._was_blank: dict[int, bool] = {}  # by the id of an optimizer that is stepping
        self._failure = ""
        recorder.hooks.before_commit.append(self._follow)

    def begin(self) -> None:
        self._is_observing = True

    def close(self) -> Unobserved:
        self._is_observing = False
        failures = [self._failure] if self._failure else []
        return Unobserved("no call of an optimizer's `step` was seen in this step", failures)

    def _follow(self) -> None:
        recorder = self._recorder
        if recorder.capture:  # nothing is computed, and what we did would become part of the graph
            return
        calls = recorder.counts[Kind.OPTIMIZER_STEP, Phase.BEGIN]
        backwards = recorder.counts[Kind.BACKWARD, Phase.END]
        if backwards and not self._has_searched:
            self._has_searched = True
            self._safely(self._watch_plain_optimizers)
        spans = recorder.enclosing(Kind.OPTIMIZER_STEP)
        for each in reversed(self._open[:]):
            if each.span is None:
                continue
            if each.span not in spans:
                self._open.remove(each)
                if "raised" not in each.span.outcome:
                    self._safely(self._finish, each)
            elif each.backwards != backwards:
                each.backwards = backwards
                each.has_closure = True
                self._safely(self._read_before, each)
        if calls != self._calls_seen and spans:
            self._calls_seen = calls
            for instance, label in recorder.labels.items():
                if label == spans[-1].subject and isinstance(instance, torch.optim.Optimizer):
                    self._safely(self._start, instance, spans[-1], spans[-1].stack)

    def _safely(self, work: Any, *args: Any) -> None:
        """An exception would leave a gap in the replay's trace, and so spoil other experiments."""
        try:
            with modes_and_autocast_off(), torch.no_grad():
                work(*args)
        except Exception as error:
            self._failure = f"the optimizer could not be read: {type(error).__name__}"

    # Optimizers that do not extend torch's

    def _watch_plain_optimizers(self) -> None:
        optimizers = plain_optimizers()
        watched = set(map(id, optimizers))
        for kind in set(map(type, optimizers)):
            probe = functools.partial(self._plain_step, watched)
            intercept(self._recorder, kind, "step", probe)

    def _plain_step(
        self, watched: set[int], optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> Observation:
        if id(optimizer) not in watched or args or kwargs or self._recorder.capture:
            return
        already_open = len(self._open)
        self._safely(self._start, optimizer, None, current_stack())
        started = self._open[already_open:]
        del self._open[already_open:]
        yield
        for each in started:
            # A `step` with a backward pass is a trainer's.
            if each.backwards == self._recorder.counts[Kind.BACKWARD, Phase.END]:
                # A wrapper returns only after the step that its inner optimizer has ended.
                each.is_wanted = self._is_wanted(optimizer)
                self._safely(self._finish, each)

    def _is_wanted(self, optimizer: Any) -> bool:
        history = self._histories.get(optimizer)
        return self._is_observing and history is not None and not history.is_examined

    # One update

    def _start(self, optimizer: Any, span: Span[Any] | None, call: Stack) -> None:
        recorder = self._recorder
        is_wrapper = is_wrapper_optimizer(optimizer)
        # A framework's wrapper only passes the step on, and may communicate as it does.
        if recorder.is_muted or (is_wrapper and not is_users_class(type(optimizer))):
            return
        history = self._histories.get(optimizer)
        update = ObservedUpdate(
            optimizer=optimizer,
            is_wrapper=is_wrapper,
            call=call,
            construction=recorder.origins.get(optimizer) or (),
            is_first_of_optimizer=history is None,
        )
        if history is None:
            history = self._histories[optimizer] = self._first_history(optimizer)
        elif not history.is_examined:
            for key, value in numbers_of(optimizer).items():
                if value != history.numbers.get(key):
                    history.changed[key] = value
        is_wanted = self._is_wanted(optimizer)
        started = _OpenUpdate(update, span, recorder.counts[Kind.BACKWARD, Phase.END], is_wanted)
        if not is_wrapper:
            self._count_lost_states(update)
        self._read_before(started)
        self._open.append(started)

    def _first_history(self, optimizer: Any) -> _History:
        kind = type(optimizer)
        if is_torchs_own(kind) or self._copied_classes.count(kind) >= _MAX_COPIES_OF_A_CLASS:
            return _History()
        try:
            return _History(template=shrunk_copy(optimizer))
        except CannotRun as obstacle:
            return _History(obstacle=str(obstacle))

    def _read_before(self, started: _OpenUpdate) -> None:
        """This is done again after each backward pass of a closure."""
        update = started.update
        if not started.is_wanted:
            return
        update.state_in_gradient = _state_in_gradient(update.optimizer)
        if type(update.optimizer) in samples.ELEMENTWISE_CLASSES:
            first = {id(each.parameter): each for each in update.samples}
            update.samples = samples.sample_weights(update.optimizer)
            for sample in update.samples:
                if earlier := first.get(id(sample.parameter)):
                    is_first = earlier.before_closure is None
                    sample.before_closure = earlier.before if is_first else earlier.before_closure
            if not started.has_closure:
                samples.sample_gradients(update.optimizer, update.samples)

    def _finish(self, started: _OpenUpdate) -> None:
        update, optimizer = started.update, started.update.optimizer
        history = self._histories.get(optimizer)
        assert history is not None
        if not update.is_wrapper:
            self._note_fresh_start(update)
        if not history.is_examined:
            history.numbers = numbers_of(optimizer)
        if not started.is_wanted:
            return
        history.is_examined = True
        if started.has_closure and not _writes_to_gradients(optimizer):
            samples.sample_gradients(optimizer, update.samples)  # a closure may also clip them
        samples.sample_results(update.samples)
        for key, value in history.changed.items():
            if key[0] == GROUP:
                update.scheduled_settings.add(key[-1])
            else:
                update.numbers_from_program[key] = value
        update.names = self._names(optimizer)
        update.copy = history.obstacle
        if history.template is not None:
            self._copied_classes.append(type(optimizer))
            update.copy = OptimizerTrials(optimizer, history.template, list(update.names.values()))
        self._examine(update)

    def _names(self, optimizer: Any) -> dict[int, str]:
        known = {id(named.tensor): named.name for named in self._recorder.catalog.all_parameters()}
        names = {}
        for index, parameter in enumerate(parameters_of(optimizer)):
            names[id(parameter)] = known.get(id(parameter), f"parameter {index}")
        return names

    # State that does not last from one update to the next

    def _count_lost_states(self, update: ObservedUpdate) -> None:
        optimizer = update.optimizer
        parameter = _last_parameter(optimizer)
        if parameter is None:
            return
        earlier = self._fresh_starts.pop(id(parameter), None)
        self._was_blank[id(optimizer)] = _has_blank_state(optimizer, parameter)
        if earlier and self._was_blank[id(optimizer)]:
            elements, states_lost = earlier
            if elements.equal(_first_elements(parameter)):
                update.states_lost = states_lost + 1

    def _note_fresh_start(self, update: ObservedUpdate) -> None:
        optimizer = update.optimizer
        parameter = _last_parameter(optimizer)
        was_blank = self._was_blank.pop(id(optimizer), False)
        if parameter is not None and was_blank and not _has_blank_state(optimizer, parameter):
            self._fresh_starts[id(parameter)] = (_first_elements(parameter), update.states_lost)


def _last_parameter(optimizer: Any) -> torch.Tensor | None:
    """Return the weight that stands for all. The last is usually small, and has a gradient."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return None
    for parameter in reversed(parameters_of(optimizer)):
        if local_part(parameter).numel() and is_dense(local_part(parameter)):
            return parameter
    return None


def _first_elements(parameter: torch.Tensor) -> torch.Tensor:
    return local_part(parameter).flatten()[:_COMPARED_ELEMENTS].to("cpu", copy=True)


def _state_tensors(optimizer: Any, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors of a parameter's state that have an element for each of its own."""
    table = getattr(optimizer, "state", None)
    state = table.get(parameter) if isinstance(table, dict) else None
    tensors = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        is_elementwise = isinstance(value, torch.Tensor) and value.shape == parameter.shape
        if is_elementwise and is_dense(local_part(value)):
            tensors[str(key)] = local_part(value)
    return tensors


def _has_blank_state(optimizer: Any, parameter: torch.Tensor) -> bool:
    return not any(tensor.any() for tensor in _state_tensors(optimizer, parameter).values())


def _state_in_gradient(optimizer: Any) -> tuple[int, str] | None:
    for parameter in parameters_of(optimizer):
        if parameter.grad is None or not is_dense(local_part(parameter.grad)):
            continue
        for key, tensor in _state_tensors(optimizer, parameter).items():
            if tensor.numel() and tensor.data_ptr() == local_part(parameter.grad).data_ptr():
                return id(parameter), key
    return None


def _writes_to_gradients(optimizer: Any) -> bool:
    """SGD's `foreach` kernel, which is the default on a GPU, adds Nesterov's term to them."""
    if type(optimizer) is not torch.optim.SGD:
        return False
    for group in optimizer.param_groups:
        is_on_device = any(not parameter.is_cpu for parameter in group["params"])
        if group["nesterov"] and (group["foreach"] or is_on_device):
            return True
    return False
