"""Refers to the tensors that a captured call would have read, so that a replay can read them.

A graph works on the same memory at each replay. The tensors are held weakly: one that the program
frees may be overwritten by a later part of the graph, and is not read.
"""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.tensors.named import NamedTensor, locate_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.aliases import alias_without_ownership
from ranktrace._tracer.torch_private.tensors import (
    operators_unobserved,
    storage_key,
    times_written,
)

# Programs often drop these at once, as in `scaler.scale(loss).backward()`. The graph computes them,
# so they lie in its pool, which lasts as long as it can be replayed.
_SCALAR_RESULTS = (Role.LOSS, Role.GRADIENT_NORM)


class CapturedReading:
    """The tensors of one role at one captured call."""

    def __init__(self, call: int, role: Role, tensors: Iterable[NamedTensor]) -> None:
        self.call = call
        self.role = role
        self.is_read_before = False  # the replay, since the graph finds the values there
        self.is_overwritten = False  # by a later part of the graph

        listed = TensorList.of(tensors)
        pieces = TensorList.of(locate_pieces(listed))
        self.storages = storage_keys(pieces)
        # Held until the capture ends, so that no later part of the graph gets their memory.
        self._scalars: list[torch.Tensor] = []
        if role in _SCALAR_RESULTS and all(map(_is_scalar_in_a_pool, pieces.tensors)):
            with operators_unobserved():  # the copies share the count of writes, but no graph
                self._scalars = [tensor.detach() for tensor in pieces.tensors]
            listed = TensorList(pieces.keys, self._scalars)
        self._keys = listed.keys
        self._tensors = _weak_references(listed.tensors)
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        if all(parameter is not None for parameter in listed.parameters):
            self._parameters = _weak_references(listed.parameters)
        self._versions = list(map(times_written, listed.tensors))

    def end_capture(self) -> None:
        """Note whether the tensors were freed or written since they were read, and let go."""
        tensors = self.tensors()
        if tensors is None or list(map(times_written, tensors.tensors)) != self._versions:
            self.is_overwritten = True
        if self._scalars:
            self._scalars = list(map(alias_without_ownership, self._scalars))
            self._tensors = _weak_references(self._scalars)

    def tensors(self) -> TensorList | None:
        """Return the tensors, or None if any is gone: rules would take a part for the whole."""
        tensors: list[Any] = list(map(operator.call, self._tensors))
        if not tensors or type(None) in map(type, tensors):
            return None
        return TensorList(self._keys, tensors, list(map(operator.call, self._parameters)))

    def release(self, tensors: list[torch.Tensor]) -> None:
        """Give up the reading if it refers to one of these tensors."""
        held = map(operator.call, self._tensors + self._parameters)
        if not set(map(id, tensors)).isdisjoint(map(id, held)):
            self._tensors = []
            self._parameters = []


def storage_keys(pieces: Iterable[NamedTensor]) -> set[int]:
    """Return the keys of the storages that hold some plain, dense tensors."""
    keys = set()
    for piece in pieces:
        if type(piece.tensor) in PLAIN_TYPES and piece.tensor.layout is torch.strided:
            keys.add(storage_key(piece.tensor))
    return keys


def _weak_references(tensors: Iterable[torch.Tensor]) -> list[weakref.ref[torch.Tensor]]:
    return list(map(weakref.ref, tensors))


def _is_scalar_in_a_pool(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    if tensor.is_cuda and torch.cuda.get_allocator_backend() != "native":
        return False  # only that allocator is known to keep a graph's freed memory for it
    return tensor.untyped_storage().nbytes() <= TINY_BYTES
