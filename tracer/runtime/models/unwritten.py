"""Watches parameters and buffers that were allocated without values, until they are written.

A write is told by three things, since each misses some. The version counter misses a write through
`.data` or by a collective, so either of those ends the watch too. What NumPy or a custom kernel
writes shows only in the fingerprints, which the analyzer compares. Those alone would miss zeros
that are written over zeros.

The patches that see `.data` and DDP's broadcast are in place only while something is watched. In a
program that initialises everything, that ends before its first forward pass.

Reads are not observed, since Dynamo guards on `Module.__getattr__`. A gradient shows that a
parameter is used, and for a buffer the code of its module's `forward` has to do.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import Module

from ranktrace._tracer.format.event_details import UnwrittenDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.models.forward_code import attributes_read_in_forward
from ranktrace._tracer.runtime.patching import Observation, TemporaryPatch, guarded_hook, observed
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.distributed import BROADCAST_COALESCED
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.modules import NORMALISATION_CLASS, own_buffers, own_tensor
from ranktrace._tracer.torch_private.tensors import (
    MetadataUnobserved,
    pin_storage_key,
    storage_key,
    times_written,
)

# Some layers are first used in the second step, as when two models take turns.
_STEPS_WATCHED = 2
# The same limit for a process that takes no steps, in batches and forward passes.
_CALLS_WATCHED = 256


class _WriteState(NamedTuple):
    """What changes when torch writes or replaces a tensor."""

    storage: int
    version: int
    local_version: int  # of a DTensor's shard, which has a counter of its own


@dataclass(eq=False)
class _Allocation:
    module: weakref.ref[Module]
    name: str  # within that module
    origin: str  # as in `UnwrittenDetails`
    stack: Stack
    state: _WriteState
    pin: object  # keeps `state.storage` from naming another storage
    contents: list[FingerprintRows]
    is_used: bool = False

    def tensor(self) -> torch.Tensor | None:
        """Return the tensor that the module now has under this name."""
        module = self.module()
        return None if module is None else own_tensor(module, self.name)

    def is_unwritten(self) -> bool:
        """Return whether the module still has the same memory, and no counter shows a write."""
        return _write_state(self.tensor()) == self.state


class _ObservedData:
    """Stands in for the descriptor `Tensor.data`, and reports each tensor whose `.data` is read.

    On the class it gives torch's own descriptor, and it equals that one. So the tables of a
    `__torch_function__` still match, and Dynamo does not take the attribute for overridden.
    """

    def __init__(self, on_read: Callable[[list[torch.Tensor]], None], original: Any) -> None:
        self._on_read = on_read
        self._original = original

    def __get__(self, tensor: torch.Tensor | None, _owner: type | None = None) -> Any:
        if tensor is None:
            return self._original
        self._on_read([tensor])
        return self._original.__get__(tensor)

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        self._original.__set__(tensor, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


hide_from_dynamo(_ObservedData.__get__, callees_too=False)
hide_from_dynamo(_ObservedData.__set__, callees_too=False)


class UnwrittenTensors:
    """Records an `unwritten` event for each watched tensor that a model uses as it is."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watched: dict[int, _Allocation] = {}  # by storage
        self._steps = 0
        self._calls = 0
        may_be_written = guarded_hook(recorder, self._drop_tensors, commit=False)
        observed_data = functools.partial(_ObservedData, may_be_written)
        self._write_patches = [TemporaryPatch(torch.Tensor, "data", observed_data)]
        if hasattr(dist, BROADCAST_COALESCED):
            wrap = functools.partial(observed, recorder, probe=self._broadcast)
            self._write_patches.append(TemporaryPatch(dist, BROADCAST_COALESCED, wrap))
        recorder.hooks.before_batch_or_forward.append(self._before_use)
        recorder.hooks.on_read.append(self._on_read)
        recorder.hooks.on_step_end.append(self._on_step_end)
        recorder.hooks.on_exit.append(self._finish)

    def watch(
        self, module: Module, name: str, tensor: torch.Tensor, origin: str, stack: Stack
    ) -> None:
        """Watch a module's own parameter or buffer, which holds uninitialised memory now."""
        state = _write_state(tensor)
        if state is None:
            return
        pieces, contents = take_fingerprints([NamedTensor("0", tensor)])
        pin = pin_storage_key(pieces.tensors[0])
        reference = weakref.ref(module)
        self._watched[state.storage] = _Allocation(
            reference, name, origin, stack, state, pin, contents
        )
        self._steps = self._calls = 0
        for patch in self._write_patches:
            patch.apply()

    def convert(self, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        """Observe `Module.to` and the like, whose copy of an unwritten tensor is unwritten too."""
        self._drop_written()
        if not self._watched:
            return
        submodules = set(map(id, Module.modules(module)))
        inside = [each for each in self._watched.values() if id(each.module()) in submodules]
        unwritten = list(filter(_has_same_contents, inside))
        yield
        for each in unwritten:
            owner, tensor = each.module(), each.tensor()
            if owner is not None and tensor is not None and not each.is_unwritten():
                self._watched.pop(each.state.storage, None)
                self.watch(owner, each.name, tensor, each.origin, each.stack)

    # Writes

    def _broadcast(self, group: Any, tensors: Any, _size: Any, src: int = 0) -> Observation:
        """DDP's broadcast copies its result back on the sender too, which gives it no values."""
        if group.rank() != src:
            return
        states = [_write_state(tensor) for tensor in tensors]
        watched = [self._watched.get(state.storage) for state in states if state]
        sent = [each for each in watched if each and each.is_unwritten()]
        yield
        for each in sent:
            each.state = _write_state(each.tensor()) or each.state

    def _drop_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for state in map(_write_state, tensors):
            if state:
                self._watched.pop(state.storage, None)

    def _drop_written(self) -> None:
        self._watched = {key: each for key, each in self._watched.items() if each.is_unwritten()}
        if not self._watched:
            for patch in self._write_patches:
                patch.undo()

    # Uses

    def _before_use(self) -> None:
        if self._calls >= _CALLS_WATCHED:
            return
        self._calls += 1
        if self._calls == _CALLS_WATCHED:
            self._finish()
            return
        self._drop_written()

    def _on_read(
        self, _event: int, role: Role, tensors: TensorList, _fingerprints: list[FingerprintRows]
    ) -> None:
        if not self._watched:
            return
        if role is Role.RECEIVED:
            self._drop_tensors(tensors.tensors)
        elif role is Role.INPUT and torch.is_grad_enabled():
            self._record_running_statistics()
        elif role is Role.GRADIENT or role is Role.APPLIED_GRADIENT:
            for each in list(self._watched.values()):
                tensor = each.tensor()
                if tensor is not None and tensor.is_leaf and tensor.grad is not None:
                    self._record(each)
                elif not each.is_used:
                    each.is_used = _is_buffer_in_use(each)

    def _record_running_statistics(self) -> None:
        """Those of the model that is called are about to be written, but from their own values."""
        call = self._recorder.innermost()
        allocations = list(self._watched.values())
        # Such a layer may be one that is never called. If it is, its gradient will show that.
        with_empty_weight = {id(each.module()) for each in allocations if each.name == "weight"}
        for each in allocations:
            module = each.module()
            if not isinstance(module, NORMALISATION_CLASS) or id(module) in with_empty_weight:
                continue
            model, _ = self._recorder.catalog.known_place(module)
            is_called = call is not None and model is not None and model.label == call.subject
            if is_called and module.training and each.name in dict(own_buffers(module)):
                self._record(each)

    def _on_step_end(self) -> None:
        self._steps += 1
        if self._steps == _STEPS_WATCHED:
            self._finish()

    def _finish(self) -> None:
        for each in list(self._watched.values()):
            if each.is_used:
                self._record(each)
        self._watched = {}
        self._drop_written()
        self._calls = _CALLS_WATCHED

    def _record(self, allocation: _Allocation) -> None:
        """End a tensor's watch, with an event if it is still unwritten and part of a model."""
        recorder = self._recorder
        is_watched = self._watched.pop(allocation.state.storage, None) is allocation
        module, tensor = allocation.module(), allocation.tensor()
        if not is_watched or module is None or tensor is None or not allocation.is_unwritten():
            return
        model, path = recorder.catalog.known_place(module)
        if model is None:
            return
        declare_model(recorder, model)
        name = f"{path}.{allocation.name}" if path else allocation.name
        details = UnwrittenDetails(name=name, origin=allocation.origin)
        event = recorder.event(Kind.UNWRITTEN, model.label, details, stack=allocation.stack)
        recorder.add_fingerprints(event, Role.ALLOCATED, allocation.contents)
        _, contents = take_fingerprints([NamedTensor("0", tensor)])
        recorder.add_fingerprints(event, Role.INSPECTED, contents)


@functools.cache
def unwritten_tensors(recorder: Recorder) -> UnwrittenTensors:
    """Return the one watch of a recorder, which a probe and an adapter share."""
    return UnwrittenTensors(recorder)


def _is_buffer_in_use(allocation: _Allocation) -> bool:
    """Return whether `forward` reads a buffer, of a module that the backward pass may have met."""
    module = allocation.module()
    if module is None or allocation.name not in dict(own_buffers(module)):
        return False
    if allocation.name not in attributes_read_in_forward(type(module)):
        return False
    trainable = [each for each in Module.parameters(module) if each.requires_grad and each.is_leaf]
    return not trainable or any(each.grad is not None for each in trainable)


def _write_state(tensor: torch.Tensor | None) -> _WriteState | None:
    """Return None for a tensor without elements here, or whose writes are not counted."""
    if tensor is None:
        return None
    with MetadataUnobserved():
        pieces = local_pieces([NamedTensor("0", tensor)])
        if len(pieces) != 1:
            return None
        local = pieces[0].tensor
        if local.layout is not torch.strided or not local.numel() or local.is_inference():
            return None
        return _WriteState(storage_key(local), times_written(tensor), times_written(local))


def _has_same_contents(allocation: _Allocation) -> bool:
    """Return whether a tensor is known to hold what it held, without waiting for a device."""
    tensor = allocation.tensor()
    if tensor is None:
        return False
    _, now = take_fingerprints([NamedTensor("0", tensor)])
    if not all(rows.ready() for rows in (*allocation.contents, *now)):
        return False
    return [rows.result() for rows in now] == [rows.result() for rows in allocation.contents]
