"""The lines that freeze parameters, and that unfreeze or add some once a model is in use."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules import module as hooks

from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.models.declaration import note_origin
from ranktrace._tracer.runtime.patching import Observation, callback, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import requires_grad_descriptor

_EARLY = "frozen from the start"


def install(recorder: Recorder) -> None:
    changes = _Changes(recorder)
    hooks.register_module_module_registration_hook(callback(recorder, changes.child_added))
    hooks.register_module_parameter_registration_hook(callback(recorder, changes.parameter_added))
    intercept(recorder, Parameter, "requires_grad_", changes.requires_grad_)

    descriptor, notice = requires_grad_descriptor(), callback(recorder, changes.will_set)

    def set_requires_grad(parameter: Parameter, value: bool) -> None:
        notice(parameter, value)
        descriptor.__set__(parameter, value)

    Parameter.requires_grad = property(descriptor.__get__, set_requires_grad)  # type: ignore[assignment]
    recorder.before_commit.append(changes.report)


class _Changes:
    """A loop over parameters is one change, so they are gathered until the next forward."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._catalog = recorder, recorder.catalog
        self._pending: dict[int, tuple[str, Stack]] = {}
        self._forwards = 0

    def child_added(self, module: Module, _name: str, child: Module | None) -> None:
        self._catalog.note_registration(module, child)
        note_origin(module)
        if child is not None and self._is_surgery(module):
            self._remember("added", child.parameters())

    def parameter_added(self, module: Module, _name: str, parameter: Parameter) -> None:
        self._catalog.note_registration(module)
        note_origin(module)
        if self._is_surgery(module):
            self._remember("added", [parameter])

    def requires_grad_(self, parameter: Parameter, /, requires_grad: Any = True) -> Observation:
        self.will_set(parameter, requires_grad)
        yield from ()

    def will_set(self, parameter: Parameter, value: bool) -> None:
        if value == parameter.requires_grad:
            return
        if self._catalog.models():
            self._remember("unfrozen" if value else "frozen", [parameter])
        elif value:
            self._pending.pop(id(parameter), None)
        else:
            self._remember(_EARLY, [parameter])

    def report(self) -> None:
        forwards = self._recorder.counts[Kind.FORWARD, Phase.BEGIN]
        self._forwards, earlier = forwards, self._forwards
        if not self._pending or forwards <= earlier:  # a new trace counts from 0
            return
        pending, self._pending = self._pending, {}
        names: dict[tuple[str, str, Stack], list[str]] = {}
        for named in self._catalog.all_parameters():
            change = pending.get(id(named.tensor))
            # A model that was frozen and then freed may have left its ids to another.
            if change and not (change[0] == _EARLY and named.tensor.requires_grad):
                names.setdefault((named.owner, *change), []).append(named.name)
        for (model, verb, stack), changed in names.items():
            details = {"change": verb, "names": changed}
            self._recorder.event(Kind.PARAMETERS_CHANGED, model, details, stack=stack)

    def _is_surgery(self, module: Module) -> bool:
        """FSDP swaps parameters all the time, but only inside a forward or backward."""
        return bool(self._catalog.known_place(module)[0]) and not self._recorder.innermost()

    def _remember(self, verb: str, parameters: Iterable[torch.Tensor]) -> None:
        change = (verb, current_stack())
        for parameter in parameters:
            if self._pending.get(id(parameter), ("",))[0] != "added":
                self._pending[id(parameter)] = change
