"""Puts a snapshot's state into the running program, by name.

State that has no counterpart in the program is skipped. Only the comparison with the recording can
tell afterwards whether it mattered.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._replay.agent.rl_state import restore_rl_state
from ranktrace._replay.agent.snapshot import (
    SnapshotReader,
    TensorEntry,
    set_generator_state,
    set_global_generators,
)
from ranktrace._tracer.runtime.framework_state import restore_framework_state
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    as_tensor,
    number_key,
    optimized_tensors,
    user_variables,
)
from ranktrace._tracer.runtime.snapshots.user_state import UserVariable
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import is_view, times_written
from ranktrace._tracer.torch_private.training import SCALER_OPTIMIZER_STATES

_NUMBER_TYPES = (int, float, bool, type(None))


class _VariableVersion(NamedTuple):
    """Changes when a variable is rebound, or when its tensor is written."""

    object_id: int
    writes: int


class SnapshotRestorer:
    """Restores weights, gradients, optimizers, scalers, schedulers, generators and variables.

    An edited script keeps its own hyperparameters, schedules, numbers and constant tensors.
    """

    def __init__(self, recorder: Recorder, snapshot: SnapshotReader, is_edited: bool) -> None:
        self._recorder = recorder
        self._snapshot = snapshot
        self._is_edited = is_edited
        # Only for an edited script: its variables as training began, by owner and name.
        self._initial_versions: dict[tuple[str, str], _VariableVersion] = {}
        if is_edited:
            recorder.hooks.before_batch_or_forward.append(self._note_initial_versions)

    def restore(self) -> None:
        """Overwrite the program's state. Raise ValueError if an edit has changed the parameters."""
        catalog = self._recorder.catalog
        index = self._snapshot.index
        self._restore_variables()
        restore_rl_state(self._recorder, self._snapshot, self._is_edited)
        parameters = catalog.all_parameters()
        buffers = catalog.all_buffers()
        mismatched = self._fill(parameters, index["weights"])
        if mismatched and self._is_edited:
            raise ValueError(f"the parameter {mismatched[0]} is not as it was recorded")
        self._fill(buffers, index["buffers"])
        if "gradients" in index:
            self._restore_gradients(parameters, index["gradients"])
        for label, state in index["optimizers"].items():
            if isinstance(optimizer := self._object_labelled(label), Optimizer):
                self._restore_optimizer(optimizer, state)
        for label, state in index["scalers"].items():
            if isinstance(scaler := self._object_labelled(label), GradScaler):
                self._restore_scaler(scaler, state)
        if not self._is_edited:
            for label, state in index["schedulers"].items():
                if isinstance(scheduler := self._object_labelled(label), LRScheduler):
                    self._snapshot.decode(state, scheduler)
        if "rng" in index:
            set_global_generators(self._snapshot.decode(index["rng"]))
        for name, state in index.get("frameworks", {}).items():
            restore_framework_state(name, functools.partial(self._snapshot.decode, state))
        catalog.generation += 1

    def _fill(self, tensors: Iterable[NamedTensor], entries: list[TensorEntry]) -> list[str]:
        """Fill tensors by name. Return the names that do not fit, or that only one side has."""
        unfilled = {(piece.owner, piece.name): piece.tensor for piece in local_pieces(tensors)}
        mismatched = []
        for entry in entries:
            target = unfilled.pop((entry["owner"], entry["name"]), None)
            if target is None or not self._snapshot.fill(target, entry):
                mismatched.append(entry["name"])
        return mismatched + [name for _, name in unfilled]

    def _restore_gradients(
        self, parameters: Iterable[NamedTensor], entries: list[TensorEntry]
    ) -> None:
        stored = {(entry["owner"], entry["name"]) for entry in entries}
        for named in parameters:
            if not any((piece.owner, piece.name) in stored for piece in local_pieces([named])):
                named.tensor.grad = None
            elif named.tensor.grad is None:
                named.tensor.grad = torch.zeros_like(named.tensor)
        self._fill(gradients_of(parameters), entries)

    def _object_labelled(self, label: str) -> object:
        """Return the optimizer, scaler or scheduler that has this label in the trace, or None."""
        recorder = self._recorder
        labelled = {name: thing for thing, name in recorder.labels.items()}
        if label in labelled:
            return labelled[label]
        # A scheduler that steps once an epoch may have no label yet. Labels begin with the class.
        class_name = label.partition("#")[0]
        for thing, _ in recorder.origins.items():
            has_label = any(thing is each for each in labelled.values())
            if not has_label and type(thing).__name__ == class_name:
                recorder.labels.of(thing)
                return thing
        return None

    def _restore_optimizer(self, optimizer: Optimizer, recorded: dict[str, Any]) -> None:
        decode = self._snapshot.decode
        for tensor, entry in self._match_parameters(optimizer, recorded["parameters"]):
            if "value" in entry:  # a tensor that belongs to no model
                decode(entry["value"], tensor)
            names = {name for name, _ in entry["state"].get("dict", ())}
            current = optimizer.state.pop(tensor, {})
            if names:
                reused = {name: value for name, value in current.items() if name in names}
                optimizer.state[tensor] = decode(entry["state"], reused, tensor)
        if self._is_edited:
            return
        for group, encoded in zip(optimizer.param_groups, recorded["groups"], strict=False):
            hyperparameters = [(name, value) for name, value in encoded["dict"] if name != "params"]
            decode({"dict": hyperparameters}, group)

    def _match_parameters(
        self, optimizer: Optimizer, entries: list[dict[str, Any]]
    ) -> list[tuple[torch.Tensor, dict[str, Any]]]:
        """Pair an optimizer's tensors with their entries in the snapshot.

        It goes by name where a parameter has one, since an edit may have changed the groups.
        """
        parameters = self._recorder.catalog.all_parameters()
        keys = {id(named.tensor): (named.owner, named.name) for named in parameters}
        entries_by_key = {(entry["owner"], entry["name"]): entry for entry in entries}
        pairs = []
        for number, tensor in enumerate(optimized_tensors(optimizer)):
            key = keys.get(id(tensor), ("", f"tensor{number}"))
            if key in entries_by_key:
                pairs.append((tensor, entries_by_key[key]))
        return pairs

    def _restore_scaler(self, scaler: GradScaler, recorded: dict[str, Any]) -> None:
        for name, encoded in recorded["dict"]:
            is_tensor = isinstance(encoded, dict) and "tensor" in encoded
            if name == SCALER_OPTIMIZER_STATES:
                # A step ends between the scaler's `step` and its `update`, which asks these states
                # what overflowed. Their keys are object ids, so they are matched by order.
                states = vars(scaler)[name].values()
                for state, (_, item) in zip(states, encoded["dict"], strict=False):
                    self._snapshot.decode(item, state)
            elif is_tensor or not self._is_edited:
                self._snapshot.decode({"dict": [[name, encoded]]}, scaler)

    def _note_initial_versions(self) -> None:
        if not self._initial_versions:
            for variable in user_variables(self._recorder):
                self._initial_versions[variable.owner, variable.name] = _version(variable.value)

    def _restore_variables(self) -> None:
        """Restore the tensors, generators and numbers in the script's own variables."""
        index = self._snapshot.index
        variables = {(v.owner, v.name): v for v in reversed(user_variables(self._recorder))}
        # A checkpoint's mark has the hash of each name, and no owner.
        findable = variables | {("", number_key(*key)): v for key, v in variables.items()}
        for entry in index["variables"]:
            key = (entry["owner"], entry["name"])
            variable = findable.get(key)
            if variable and self._initial_versions.get(key) != _version(variable.value):
                self._restore_tensor_variable(variable, entry)
        for owner, name, state in index.get("generators", ()):
            if variable := findable.get((owner, name)):
                set_generator_state(variable.value, self._snapshot.decode(state))
        numbers = index.get("numbers")
        if not numbers or self._is_edited:
            return
        for variable in variables.values():
            if type(variable.value) in _NUMBER_TYPES:
                hashed_name = number_key(variable.owner, variable.name)
                if hashed_name in numbers:
                    variable.rebind(numbers[hashed_name])

    def _restore_tensor_variable(self, variable: UserVariable, entry: TensorEntry) -> None:
        """Write into the variable's tensor or array where that is safe, and else rebind it."""
        snapshot = self._snapshot
        value = variable.value
        if "dataset" not in entry:
            return
        if value is None:
            variable.rebind(snapshot.load(entry))
            return
        tensor = as_tensor(value)
        if tensor is None:
            return
        pieces = local_pieces([NamedTensor("", tensor)])
        if pieces and pieces[0].tensor is not tensor:  # a wrapper, such as a DTensor
            snapshot.fill(pieces[0].tensor, entry)
            return

        recorded = snapshot.load(entry, near=tensor)
        if pieces and _is_equal(tensor, recorded):
            return
        # Filling a slice of a dataset, such as the last batch, would change the dataset.
        if pieces and not _is_slice(value) and snapshot.fill(tensor, entry):
            return
        is_rebound = variable.rebind(
            recorded.numpy() if isinstance(value, np.ndarray) else recorded
        )
        if pieces and not is_rebound:
            snapshot.fill(tensor, entry)


def _is_slice(value: Any) -> bool:
    return value.base is not None if isinstance(value, np.ndarray) else is_view(value)


def _is_equal(ours: torch.Tensor, recorded: torch.Tensor) -> bool:
    if ours.layout != recorded.layout or ours.dtype != recorded.dtype:
        return False
    return torch.equal(ours.detach().cpu(), recorded.cpu())


def _version(value: Any) -> _VariableVersion:
    writes = times_written(value) if isinstance(value, torch.Tensor) else 0
    return _VariableVersion(id(value), writes)
