"""Records the lines that freeze parameters, and that unfreeze or add some to a model in use.

The same hooks tell the catalog of every module that is constructed. Copies are noted too.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from ranktrace._tracer.format.event_details import ParametersChangedDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.models.declaration import note_copy, note_origin
from ranktrace._tracer.runtime.patching import Observation, guarded_hook, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.autograd import requires_grad_descriptor

_FROZEN_EARLY = "frozen from the start"  # before any model was in use


def install(recorder: Recorder) -> None:
    """Observe the registration of children and parameters, and changes of `requires_grad`."""
    probe = _ParameterProbe(recorder)
    register_module_module_registration_hook(guarded_hook(recorder, probe.child_added))
    register_module_parameter_registration_hook(guarded_hook(recorder, probe.parameter_added))
    intercept(recorder, Parameter, "requires_grad_", probe.requires_grad_)
    intercept(recorder, Module, "__setstate__", _copy_module, commit=False)

    descriptor = requires_grad_descriptor()
    before_set = guarded_hook(recorder, probe.before_set_requires_grad)

    def set_requires_grad(parameter: Parameter, value: bool) -> None:
        before_set(parameter, value)
        descriptor.__set__(parameter, value)

    Parameter.requires_grad = property(descriptor.__get__, set_requires_grad)  # type: ignore[assignment]
    recorder.hooks.before_commit.append(probe.record_changes)


def _copy_module(module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
    """A copy gets its parameters and children all at once, past the hooks."""
    note_copy(module)
    yield from ()


class _ParameterChange(NamedTuple):
    verb: str
    stack: Stack


class _ParameterProbe:
    """Gathers changes until the next forward pass, so that a loop over parameters is one event."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._catalog = recorder.catalog
        self._pending: dict[int, _ParameterChange] = {}  # by the parameter's id
        self._forwards_seen = 0

    def child_added(self, module: Module, _name: str, child: Module | None) -> None:
        self._catalog.note_registration(module, child)
        note_origin(module)
        if child is not None and self._changes_model_in_use(module):
            self._remember("added", child.parameters())

    def parameter_added(self, module: Module, _name: str, parameter: Parameter) -> None:
        self._catalog.note_registration(module)
        note_origin(module)
        if self._changes_model_in_use(module):
            self._remember("added", [parameter])

    def requires_grad_(self, parameter: Parameter, /, requires_grad: Any = True) -> Observation:
        self.before_set_requires_grad(parameter, requires_grad)
        yield from ()

    def before_set_requires_grad(self, parameter: Parameter, value: bool) -> None:
        if value == parameter.requires_grad:
            return
        if self._catalog.models():
            self._remember("unfrozen" if value else "frozen", [parameter])
        elif value:
            self._pending.pop(id(parameter), None)
        else:
            self._remember(_FROZEN_EARLY, [parameter])

    def record_changes(self) -> None:
        """Record one event for each model and line, if a forward pass has just begun."""
        forwards = self._recorder.counts[Kind.FORWARD, Phase.BEGIN]
        has_new_forward = forwards > self._forwards_seen  # a new trace counts from 0
        self._forwards_seen = forwards
        if not self._pending or not has_new_forward:
            return
        pending, self._pending = self._pending, {}
        names_by_change: dict[tuple[str, _ParameterChange], list[str]] = {}
        for named in self._catalog.all_parameters():
            change = pending.get(id(named.tensor))
            if change is None:
                continue
            # A model that was frozen and then freed may have left its ids to another.
            if change.verb == _FROZEN_EARLY and named.tensor.requires_grad:
                continue
            names_by_change.setdefault((named.owner, change), []).append(named.name)
        for (model, change), names in names_by_change.items():
            details = ParametersChangedDetails(change=change.verb, names=names)
            self._recorder.event(Kind.PARAMETERS_CHANGED, model, details, stack=change.stack)

    def _changes_model_in_use(self, module: Module) -> bool:
        model, _ = self._catalog.known_place(module)
        # FSDP swaps parameters all the time, but only inside a forward or backward.
        return model is not None and not self._recorder.innermost()

    def _remember(self, verb: str, parameters: Iterable[torch.Tensor]) -> None:
        change = _ParameterChange(verb, current_stack())
        for parameter in parameters:
            earlier = self._pending.get(id(parameter))
            if earlier is None or earlier.verb != "added":
                self._pending[id(parameter)] = change
