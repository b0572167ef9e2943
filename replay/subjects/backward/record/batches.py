"""Remembers the latest batches, and finds those that fed a loss.

Trainers fetch batches before the step that uses them, so this runs from the program's start.
"""

from collections import deque
from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ranktrace._replay.subjects.backward.calls import LoaderBatch
from ranktrace._replay.subjects.backward.record.storages import extent_of, is_dense, read_of
from ranktrace._replay.subjects.backward.record.taper import Taper
from ranktrace._replay.subjects.backward.tape import Read, Value
from ranktrace._tracer.runtime.process.stacks import current_stack

# Trainer fetches all micro-batches of a step at once. The latest two are kept whatever their size.
_MAX_BATCHES = 130
_MAX_BYTES = 1 << 28
_MAX_TENSORS = 256  # each that comes from a worker holds a file descriptor
_MIN_BATCHES = 2


@dataclass
class _HeldBatch:
    batch: LoaderBatch
    reads: dict[str, Read] = field(default_factory=dict)  # of all its tensors, once taping began


class RecentBatches:
    """The batches that loaders gave last."""

    def __init__(self) -> None:
        self._held: deque[_HeldBatch] = deque(maxlen=_MAX_BATCHES)
        # Workers are given indices some batches ahead, so a batch's size is among the latest.
        self._sizes: deque[int] = deque(maxlen=_MAX_BATCHES)

    def note_indices(self, indices: Any, makes_batches: bool) -> None:
        """Note what a loader's sampler gave."""
        if not makes_batches:
            self._sizes.clear()
        elif isinstance(indices, Sized):
            self._sizes.append(len(indices))

    def add(self, tensors: dict[str, torch.Tensor], taper: Taper | None) -> None:
        """Note a batch that a loader has just given."""
        dense = {name: tensor for name, tensor in tensors.items() if is_dense(tensor)}
        held = _HeldBatch(LoaderBatch(dense, self._size_of(dense), current_stack()))
        self._held.append(held)
        if taper is not None:
            _put_on_tape(held, taper)
        while len(self._held) > _MIN_BATCHES and self._holds_too_much():
            self._held.popleft()

    def put_on_tape(self, taper: Taper) -> None:
        """Make values of the batches that were fetched before the step."""
        for held in self._held:
            _put_on_tape(held, taper)

    def feeding(self, reads: list[Read]) -> list[LoaderBatch]:
        """Return the batches of which something is among these reads, or an equal copy is."""
        used = {read.value for read in reads}
        found = []
        for held in self._held:
            own = {name: read for name, read in held.reads.items() if read.value in used}
            if own:
                found.append(_as_fetched(held, own))
        if found:
            return found
        # A batch that was moved to its device before the step is there only as a copy.
        copies = [value for value in used if _may_be_copy(value)]
        for held in reversed(self._held):
            own = _equal_copies(held, copies)
            if own and (not found or len(own) > len(found[0].reads)):
                found = [_as_fetched(held, own)]
        for batch in found:
            for read in batch.reads.values():
                read.value.is_batch = True
        return found

    def _holds_too_much(self) -> bool:
        tensors = [tensor for held in self._held for tensor in held.batch.tensors.values()]
        return len(tensors) > _MAX_TENSORS or sum(each.nbytes for each in tensors) > _MAX_BYTES

    def _size_of(self, tensors: dict[str, torch.Tensor]) -> int | None:
        leading = {size for tensor in tensors.values() for size in tensor.shape[:2]}
        for size in reversed(self._sizes):
            if size in leading:
                return size
        return self._sizes[-1] if self._sizes else None


def _put_on_tape(held: _HeldBatch, taper: Taper) -> None:
    """A batch is stored, also if the ops that made it are known."""
    storages = taper.storages
    for name, tensor in held.batch.tensors.items():
        region = storages.find(tensor)
        if region is None or (region.value.producer is None and not region.value.is_batch):
            region = storages.add(tensor, extent_of(tensor))
        region.value.is_computed = False
        region.value.is_batch = True
        storages.store(tensor, region)
        held.reads[name] = read_of(tensor, region)


def _as_fetched(held: _HeldBatch, used: dict[str, Read]) -> LoaderBatch:
    """The program may have changed the batch's own tensors since."""
    tensors = {name: read.contents() for name, read in held.reads.items()}
    return replace(held.batch, tensors=tensors, reads=used)


def _may_be_copy(value: Value) -> bool:
    return value.producer is None and value.weight is None and value.stored is not None


def _equal_copies(held: _HeldBatch, values: list[Value]) -> dict[str, Read]:
    found = {}
    for name, read in held.reads.items():
        for value in values:
            is_alike = value.length == read.value.length > 1 and value.dtype is read.value.dtype
            if is_alike and torch.equal(value.contents(), read.value.contents().to(value.device)):
                found[name] = replace(read, value=value)
    return found
