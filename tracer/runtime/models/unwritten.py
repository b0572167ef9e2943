"""Watches parameters and buffers that were allocated without values, until they are written.

A write is told by three things, since each misses some. The version counter misses a write through
`.data` or by a collective, so either of those ends the watch too. What NumPy or a custom kernel
writes shows only in the fingerprints, which the analyzer compares. Those alone would miss zeros
that are written over zeros.

The patches that see `.data` and the use of a module's attributes are in place only while something
is watched. In a program that initialises everything, that ends before its first forward pass.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.nn import Module

from ranktrace._tracer.format.event_details import UnwrittenDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.patching import Observation, TemporaryPatch, guarded_hook, observed
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.distributed import BROADCAST_COALESCED
from ranktrace._tracer.torch_private.dynamo import has_compiled, hide_from_dynamo
from ranktrace._tracer.torch_private.modules import NORMALISATION_CLASS, own_tensor
from ranktrace._tracer.torch_private.tensors import pin_storage_key, storage_key, times_written

# A buffer may be used ahead of a step's forward pass, so the watch lasts into the second step.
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


class UnwrittenTensors:
    """Records an `unwritten` event for each watched tensor that a model uses as it is."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watched: dict[int, _Allocation] = {}  # by storage
        self._by_attribute: dict[tuple[int, str], _Allocation] = {}  # by module's id and name
        self._steps = 0
        self._calls = 0
        self._write_patches = [TemporaryPatch(torch.Tensor, "data", self._observed_data)]
        if hasattr(dist, BROADCAST_COALESCED):
            wrap = functools.partial(observed, recorder, probe=self._broadcast)
            self._write_patches.append(TemporaryPatch(dist, BROADCAST_COALESCED, wrap))
        self._use_patch = TemporaryPatch(Module, "__getattr__", self._observed_getattr)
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

    def _observed_data(self, descriptor: Any) -> property:
        may_be_written = guarded_hook(self._recorder, self._drop_tensors, commit=False)

        def get_data(tensor: torch.Tensor) -> Any:
            may_be_written([tensor])
            return descriptor.__get__(tensor)

        hide_from_dynamo(get_data, callees_too=False)
        return property(get_data, descriptor.__set__)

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
            self._by_attribute = {}
            for patch in (*self._write_patches, self._use_patch):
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
        self._by_attribute = {}
        for each in self._watched.values():
            tensor = each.tensor()
            if tensor is not None and not tensor.requires_grad:  # or a gradient will show its use
                self._by_attribute[id(each.module()), each.name] = each
        if self._by_attribute:
            self._use_patch.apply()

    def _observed_getattr(self, original: Callable[[Module, str], Any]) -> Callable[..., Any]:
        note_use = guarded_hook(self._recorder, self._note_use, commit=False)

        @functools.wraps(original)
        def get_attribute(module: Module, name: str) -> Any:
            if not is_compiling() and (id(module), name) in self._by_attribute:
                note_use(module, name)
            return original(module, name)

        hide_from_dynamo(get_attribute, callees_too=False)
        return get_attribute

    def _note_use(self, module: Module, name: str) -> None:
        allocation = self._by_attribute.pop((id(module), name))
        allocation.is_used = True
        # Running statistics are about to be written, but from their own earlier values.
        is_training = self._recorder.thread.in_forward and torch.is_grad_enabled()
        if is_training and isinstance(module, NORMALISATION_CLASS):
            self._record(allocation, read=True)

    def _on_read(
        self, _event: int, role: Role, tensors: TensorList, _fingerprints: list[FingerprintRows]
    ) -> None:
        if not self._watched:
            return
        if role is Role.RECEIVED:
            self._drop_tensors(tensors.tensors)
        elif role is Role.GRADIENT or role is Role.APPLIED_GRADIENT:
            for each in list(self._watched.values()):
                tensor = each.tensor()
                if tensor is not None and tensor.is_leaf and tensor.grad is not None:
                    self._record(each, read=True)

    def _on_step_end(self) -> None:
        self._steps += 1
        if self._steps == _STEPS_WATCHED:
            self._finish()

    def _finish(self) -> None:
        for each in list(self._watched.values()):
            tensor = each.tensor()
            if each.is_used:
                self._record(each, read=True)
            elif has_compiled() and tensor is not None and not tensor.requires_grad:
                self._record(each, read=None)
        self._watched = {}
        self._drop_written()
        self._calls = _CALLS_WATCHED

    def _record(self, allocation: _Allocation, *, read: bool | None) -> None:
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
        details = UnwrittenDetails(name=name, origin=allocation.origin, read=read)
        event = recorder.event(Kind.UNWRITTEN, model.label, details, stack=allocation.stack)
        recorder.add_fingerprints(event, Role.ALLOCATED, allocation.contents)
        _, contents = take_fingerprints([NamedTensor("0", tensor)])
        recorder.add_fingerprints(event, Role.INSPECTED, contents)


@functools.cache
def unwritten_tensors(recorder: Recorder) -> UnwrittenTensors:
    """Return the one watch of a recorder, which a probe and an adapter share."""
    return UnwrittenTensors(recorder)


def _write_state(tensor: torch.Tensor | None) -> _WriteState | None:
    """Return None for a tensor without elements here, or whose writes are not counted."""
    if tensor is None:
        return None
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
