"""Puts a snapshot's state into the running program.

What has no counterpart is passed over: only the comparison afterwards can tell if it mattered.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._replay.agent.snapshot import (
    Description,
    Snapshot,
    set_generators,
    set_own_generator,
)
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
from ranktrace._tracer.torch_private.tensors import SCALER_OPTIMIZER_STATES, is_view, times_written


class Restorer:
    """An edited script keeps its own hyperparameters, numbers and constant tensors."""

    def __init__(self, recorder: Recorder, snapshot: Snapshot, is_edited: bool) -> None:
        self._recorder, self._snapshot, self._is_edited = recorder, snapshot, is_edited
        self._at_first: dict[tuple[str, str], tuple[int, int]] = {}
        if is_edited:
            recorder.before_batch_or_forward.append(self._note_constants)

    def restore(self) -> None:
        recorder, snapshot = self._recorder, self._snapshot
        catalog, index = recorder.catalog, snapshot.index
        self._put_variables()
        parameters = catalog.all_parameters()
        buffers = catalog.all_buffers()
        misfits = self._fill(parameters, index["weights"])
        if misfits and self._is_edited:
            raise ValueError(f"the parameter {misfits[0]} is not as it was recorded")
        self._fill(buffers, index["buffers"])
        if "gradients" in index:
            self._put_gradients(parameters, index["gradients"])
        for label, state in index["optimizers"].items():
            if isinstance(optimizer := self._labelled(label), Optimizer):
                self._put_optimizer(optimizer, state)
        for label, state in index["scalers"].items():
            if isinstance(scaler := self._labelled(label), GradScaler):
                self._put_scaler(scaler, state)
        for label, state in {} if self._is_edited else index["schedulers"].items():
            if isinstance(scheduler := self._labelled(label), LRScheduler):
                snapshot.decode(state, scheduler)
        set_generators(snapshot.decode(index["rng"]))
        catalog.generation += 1

    def _fill(self, tensors: Iterable[NamedTensor], described: list[Description]) -> list[str]:
        """Returns the names of those that do not fit, or that only one side has."""
        found = {(piece.owner, piece.name): piece.tensor for piece in local_pieces(tensors)}
        misfits = []
        for each in described:
            target = found.pop((each["owner"], each["name"]), None)
            if target is None or not self._snapshot.fill(target, each):
                misfits.append(each["name"])
        return misfits + [name for _, name in found]

    def _put_gradients(
        self, parameters: Iterable[NamedTensor], described: list[Description]
    ) -> None:
        held = {(each["owner"], each["name"]) for each in described}
        for named in parameters:
            if not any((piece.owner, piece.name) in held for piece in local_pieces([named])):
                named.tensor.grad = None
            elif named.tensor.grad is None:
                named.tensor.grad = torch.zeros_like(named.tensor)
        self._fill(gradients_of(parameters), described)

    def _labelled(self, label: str) -> object:
        """One that steps once an epoch may have no label yet."""
        recorder = self._recorder
        known = {name: thing for thing, name in recorder.labels.items()}
        for thing, _ in recorder.origins.items() if label not in known else ():
            is_new = not any(thing is each for each in known.values())
            if is_new and type(thing).__name__ == label.partition("#")[0]:
                recorder.labels.of(thing)
                return thing
        return known.get(label)

    def _put_optimizer(self, optimizer: Optimizer, recorded: dict[str, Any]) -> None:
        decode = self._snapshot.decode
        for tensor, entry in self._in_order(optimized_tensors(optimizer), recorded["parameters"]):
            if "value" in entry:
                decode(entry["value"], tensor)
            names = {name for name, _ in entry["state"].get("dict", ())}
            state = optimizer.state.pop(tensor, {})
            state = {name: value for name, value in state.items() if name in names}
            if names:
                optimizer.state[tensor] = decode(entry["state"], state, tensor)
        for group, encoded in zip(optimizer.param_groups, recorded["groups"], strict=False):
            if not self._is_edited:
                decode({"dict": [pair for pair in encoded["dict"] if pair[0] != "params"]}, group)

    def _in_order(
        self, tensors: list[torch.Tensor], entries: list[dict[str, Any]]
    ) -> list[tuple[torch.Tensor, dict[str, Any]]]:
        """By name where a parameter has one, since an edit may have changed the groups."""
        names = {id(n.tensor): (n.owner, n.name) for n in self._recorder.catalog.all_parameters()}
        named = {(entry["owner"], entry["name"]): entry for entry in entries}
        pairs = (
            (tensor, named.get(names.get(id(tensor), ("", f"tensor{number}"))))
            for number, tensor in enumerate(tensors)
        )
        return [(tensor, entry) for tensor, entry in pairs if entry]

    def _put_scaler(self, scaler: GradScaler, recorded: dict[str, Any]) -> None:
        """The boundary lies between its `step` and its `update`, which asks what overflowed."""
        for name, encoded in recorded["dict"]:
            if name == SCALER_OPTIMIZER_STATES:
                pairs = zip(vars(scaler)[name].values(), encoded["dict"], strict=False)
                for state, (_, item) in pairs:
                    self._snapshot.decode(item, state)
            elif not self._is_edited or (isinstance(encoded, dict) and "tensor" in encoded):
                self._snapshot.decode({"dict": [[name, encoded]]}, scaler)

    def _note_constants(self) -> None:
        if not self._at_first:
            places = user_variables(self._recorder)
            self._at_first = {(each.owner, each.name): _history(each.value) for each in places}

    def _put_variables(self) -> None:
        snapshot, index = self._snapshot, self._snapshot.index
        places = {
            (each.owner, each.name): each for each in reversed(user_variables(self._recorder))
        }
        for described in index["variables"]:
            key = described["owner"], described["name"]
            if (place := places.get(key)) and self._at_first.get(key) != _history(place.value):
                self._put_tensor(place, described)
        for owner, name, state in index.get("generators", ()):
            if place := places.get((owner, name)):
                set_own_generator(place.value, snapshot.decode(state))
        numbers = {} if self._is_edited else index.get("numbers", {})
        for place in places.values() if numbers else ():
            is_number = type(place.value) in (int, float, bool, type(None))
            if is_number and (digest := number_key(place.owner, place.name)) in numbers:
                place.rebind(numbers[digest])

    def _put_tensor(self, place: UserVariable, described: Description) -> None:
        snapshot, tensor = self._snapshot, as_tensor(place.value)
        if "dataset" not in described or (tensor is None and place.value is not None):
            return
        parts = [] if tensor is None else local_pieces([NamedTensor("", tensor)])
        is_array = isinstance(place.value, np.ndarray)
        if not parts or parts[0].tensor is tensor:
            fresh = snapshot.fresh(described, tensor)
            if parts and _is_same(parts[0].tensor, fresh):
                return
            # Filling a slice of a dataset, such as the last batch, would change the dataset.
            is_slice = place.value.base is not None if is_array else parts and is_view(place.value)
            fits = bool(parts) and not is_slice and snapshot.fill(parts[0].tensor, described)
            if fits or place.rebind(fresh.numpy() if is_array else fresh):
                return
        for part in parts[:1]:
            snapshot.fill(part.tensor, described)


def _is_same(ours: torch.Tensor, recorded: torch.Tensor) -> bool:
    is_alike = (ours.layout, ours.dtype) == (recorded.layout, recorded.dtype)
    return is_alike and torch.equal(ours.detach().cpu(), recorded.cpu())


def _history(value: Any) -> tuple[int, int]:
    return id(value), times_written(value) if isinstance(value, torch.Tensor) else 0
