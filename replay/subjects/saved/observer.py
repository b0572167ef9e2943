"""Copies the trained models as the step begins, and gathers what the step saves and exports.

The copies come first because a job may convert its model in place. Experiments run when the step
has ended, since a model may be spread over several files.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from ranktrace._replay.subjects.saved.calls import ModuleCall, observe_outermost_calls, record_call
from ranktrace._replay.subjects.saved.module_copies import copy_module
from ranktrace._replay.subjects.saved.observed import ExportedModule, SavedFile, SavedInStep
from ranktrace._replay.subjects.saved.torch_private import is_tracing
from ranktrace._replay.subjects.saved.trained import TrainedModels
from ranktrace._replay.subjects.saved.writers import observe_writers
from ranktrace._replay.verify.experiment import CannotRun, Examine, Unobserved
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept_outermost
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.dispatcher import modes_and_autocast_off

_MAX_EXPORTS = 6  # each is a copy of a model


def install(recorder: Recorder, examine: Examine) -> "SavedObserver":
    """Follow calls from now on, since the step of a save may have no input of its own."""
    return SavedObserver(recorder, examine)


class SavedObserver:
    def __init__(self, recorder: Recorder, examine: Examine) -> None:
        self._recorder = recorder
        self._examine = examine
        self._trained = TrainedModels(recorder)
        self._saved: SavedInStep | None = None  # None outside the step
        self._updates = 0  # that the job had made when the models were copied
        self._exported: IdentityMap[Module, bool] = IdentityMap()
        self._loads: IdentityMap[Module, Stack] = IdentityMap()
        self._uncalled: list[Module] = []  # those that were loaded in the step
        self._originals: list[tuple[Module, ExportedModule]] = []
        self._reason = "this step saves and exports no model"
        recorder.hooks.before_commit.append(self._note_new_models)
        observe_outermost_calls(recorder, self._call)
        intercept_outermost(recorder, Module, "load_state_dict", self._load)
        observe_writers(recorder, self)

    def begin(self) -> None:
        self._updates = self._recorder.counter.updates
        self._saved = SavedInStep(models=[], is_distributed=False, live=[])
        with self._failure_noted("the trained model"):
            self._saved = self._trained.copy_models()

    def close(self) -> Unobserved:
        self._hand_over()
        self._saved = None
        return Unobserved(self._reason)

    def _hand_over(self) -> None:
        saved = self._saved
        if saved is None:
            return
        while self._uncalled:
            module = self._uncalled.pop(0)
            if self._updates == self._recorder.counter.updates and self._is_export(module):
                self._add_export(module, None, ())
        while self._originals:
            module, export = self._originals.pop()
            if not self._trained.knows(module):
                export.is_trained_further = any(p.grad is not None for p in module.parameters())
        if saved.models and (saved.files or saved.exports):
            self._examine(saved)
        elif saved.obstacles:
            self._reason = saved.obstacles[0]
        elif saved.files or saved.exports:
            self._reason = "no model has been trained by this step"

    def _is_observing(self) -> bool:
        """Also copies the models anew, if an update has come since the step began."""
        if self._saved is not None and self._updates != self._recorder.counter.updates:
            self._hand_over()
            self.begin()
        return self._saved is not None

    @contextlib.contextmanager
    def _failure_noted(self, what: str) -> Iterator[None]:
        """An exception would leave a gap in the replay's trace, and so spoil other experiments."""
        try:
            with modes_and_autocast_off(), torch.no_grad():
                yield
        except Exception as error:
            cause = str(error) if isinstance(error, CannotRun) else type(error).__name__
            if self._saved is not None:
                self._saved.obstacles.append(f"{what} could not be copied ({cause})")

    def _note_new_models(self) -> None:
        if self._recorder.capture:  # the copies would become a part of the graph
            return
        # `torch.jit.trace` would record the reading of the weights, and then fail its own check.
        if self._trained.has_new_models() and not is_tracing():
            with self._failure_noted("a model's first weights"):
                self._trained.note_first_weights()

    # Files

    def on_file(self, read: Callable[[], SavedFile]) -> None:
        if not self._is_observing():
            return
        with self._failure_noted("a file's tensors"):
            file = read()
            if self._saved is not None and file.tensors:
                self._saved.files.append(file)

    def on_program(self, module_of: Callable[[], Module]) -> None:
        if self._is_observing():
            with self._failure_noted("an exported program"):
                self._add_export(module_of(), None, current_stack(), is_program=True)

    # Modules

    def _load(self, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        if self._is_observing():
            stack = current_stack()
            for submodule in module.modules():
                self._loads[submodule] = stack
            self._uncalled.append(self._recorder.catalog.unwrap(module))

    def _call(self, wrapper: Module, /, *args: Any, **kwargs: Any) -> Observation:
        recorder = self._recorder
        if recorder.is_muted or recorder.capture or is_tracing():  # the output would not be real
            return
        module = self._recorder.catalog.unwrap(wrapper)
        keep: Callable[[ModuleCall], None] = functools.partial(self._trained.keep_call, wrapper)
        is_training = module.training if hasattr(module, "training") else False
        goes_on_training = is_training and torch.is_grad_enabled() and self._trained.knows(module)
        if not goes_on_training and self._is_observing():
            if self._is_export(module):
                keep = functools.partial(self._add_export, module, use=current_stack())
            elif self._exported.get(module):
                return
        sample = functools.partial(self._trained.sample_weights, module)
        yield from record_call(self._recorder, wrapper, (args, kwargs), sample, keep)

    def _is_export(self, module: Module) -> bool:
        if self._exported.get(module):
            return False
        with self._failure_noted("an exported module"):
            return self._trained.is_new_or_converted(module)
        return False

    def _add_export(
        self, module: Module, call: ModuleCall | None, use: Stack, *, is_program: bool = False
    ) -> None:
        saved = self._saved
        assert saved is not None
        self._exported[module] = True
        if len(saved.exports) == _MAX_EXPORTS:
            saved.obstacles.append(f"only the first {_MAX_EXPORTS} exports were compared")
            return
        with self._failure_noted(f"the exported {type(module).__name__}"):
            export = ExportedModule(
                module=copy_module(module, lambda tensor: tensor.detach().clone()),
                call=call,
                is_program=is_program,
                file=saved.files[-1] if saved.files else None,
                load=self._loads.get(module) or (),
                use=use,
            )
            saved.exports.append(export)
            if not is_program:  # a traced module shares the trained model's parameters
                self._originals.append((module, export))
