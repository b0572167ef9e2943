"""Knows which `Value` each storage holds now, and preserves those that are stored.

A small value is copied when it is first read. A weight or a large value stays in the program's own
memory, and is copied only if that is about to be written or freed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.backward.folding import have_same_bits
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, ViewOp, ops_leading_to
from ranktrace._replay.subjects.backward.torch_private import storage_behind
from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.torch_private.tensors import (
    has_torch_dispatch,
    pin_storage_key,
    storage_key,
)

SMALL_BYTES = 1 << 20  # a storage up to this size is cheap to copy whole
# NumPy can write to its arrays unseen, so these are copied up to a larger size.
_SMALL_BYTES_OF_NUMPY = 1 << 25
_MAX_VIEW_OPS = 6  # that are remembered behind one view
_SWEEP_STORAGES = 4096  # freed storages are forgotten after this many new ones


class Extent(NamedTuple):
    """The elements of a storage from a tensor's first to its last."""

    dtype: torch.dtype
    start: int
    stop: int

    def contains(self, other: "Extent") -> bool:
        """Return whether `other` lies inside this."""
        return self.dtype is other.dtype and self.start <= other.start and other.stop <= self.stop

    def overlaps(self, other: "Extent") -> bool:
        """Return whether the two share a byte."""
        own_size, other_size = self.dtype.itemsize, other.dtype.itemsize
        last_start = max(self.start * own_size, other.start * other_size)
        return last_start < min(self.stop * own_size, other.stop * other_size)


@dataclass(eq=False, slots=True)
class Region:
    """The part of a storage that holds a value."""

    value: Value
    extent: Extent
    is_shared: bool = False  # `value.stored` is the storage's own memory
    is_numpys: bool = False  # NumPy may share the storage, which can then not be resized
    arriving: Value | None = None  # is to store what a collective writes here, once that is read
    views: dict[object, tuple[ViewOp, ...]] = field(default_factory=dict)  # by `_layout_of`

    def note_view(self, source: torch.Tensor, view: torch.Tensor, name: str, stack: Stack) -> None:
        """Note the call that has made one view of the value from another."""
        if _layout_of(view) != _layout_of(source):
            made = ViewOp(name, stack, tuple(source.shape), tuple(view.shape))
            earlier = self.views.get(_layout_of(source), ())
            self.views[_layout_of(view)] = (*earlier, made)[-_MAX_VIEW_OPS:]


@dataclass(slots=True)
class _KnownStorage:
    pin: Any  # keeps the storage's key from being used again, and tells when it is freed
    is_from_step: bool = False  # a taped op allocated it
    regions: list[Region] = field(default_factory=list)  # the newest last


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has elements, which its strides pick from its storage."""
    if has_torch_dispatch(tensor) or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    return is_readable(tensor) and tensor.numel() > 0


def extent_of(tensor: torch.Tensor) -> Extent:
    """Return where a dense tensor lies in its storage."""
    start = last = int(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    if tensor.is_complex():
        return Extent(tensor.dtype.to_real(), 2 * start, 2 * last + 2)
    return Extent(tensor.dtype, start, last + 1)


def whole_extent(tensor: torch.Tensor) -> Extent:
    """Return the extent of a tensor's whole storage."""
    dtype = tensor.dtype.to_real()
    return Extent(dtype, 0, tensor.untyped_storage().nbytes() // dtype.itemsize)


def elements_of(storage: torch.UntypedStorage, extent: Extent) -> torch.Tensor:
    """Return a part of a storage as a flat tensor, which autograd knows nothing of."""
    flat = torch.empty(0, dtype=extent.dtype, device=storage.device)
    return flat.set_(storage, extent.start, (extent.stop - extent.start,), (1,))


def read_of(tensor: torch.Tensor, region: Region, flows: bool = False) -> Read:
    """Describe a tensor as a view of the value that it lies in."""
    is_complex = tensor.is_complex()
    strides, offset = tensor.stride(), int(tensor.storage_offset())
    if is_complex:
        strides, offset = tuple(2 * stride for stride in strides), 2 * offset
    layout = (tuple(tensor.shape), strides, offset - region.extent.start)
    views = region.views.get(_layout_of(tensor), ())
    return Read(region.value, *layout, flows, is_complex, tensor.is_conj(), tensor.is_neg(), views)


def _layout_of(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class StorageValues:
    """The values in all storages that the step has used and that are still alive."""

    def __init__(self) -> None:
        self._by_key: dict[int, _KnownStorage] = {}
        self._sweep_at = _SWEEP_STORAGES

    def find(self, tensor: torch.Tensor) -> Region | None:
        """Return the newest region that a dense tensor lies in."""
        known = self._by_key.get(storage_key(tensor))
        if known is not None and known.regions:
            extent = extent_of(tensor)
            for region in reversed(known.regions):
                if region.extent.contains(extent):
                    return region
        return None

    def is_from_step(self, tensor: torch.Tensor) -> bool:
        """Return whether a taped op has allocated a tensor's storage."""
        return self._known(tensor).is_from_step

    def add(self, tensor: torch.Tensor, extent: Extent, producer: TapeOp | None = None) -> Region:
        """Begin a new value in a part of a tensor's storage."""
        value = Value(extent.dtype, tensor.device, extent.stop - extent.start, producer)
        region = Region(value, extent)
        self._known(tensor).regions.append(region)
        return region

    def add_allocated(self, tensor: torch.Tensor, producer: TapeOp) -> Region:
        """Begin the first value of a storage that an op has just returned."""
        self._known(tensor).is_from_step = True
        return self.add(tensor, whole_extent(tensor), producer)

    def add_unknown(self, tensor: torch.Tensor) -> Region:
        """Begin a value that no taped op made. Of a large storage it is only the part read."""
        if tensor.untyped_storage().nbytes() <= SMALL_BYTES:
            return self.add(tensor, whole_extent(tensor))
        return self.add(tensor, extent_of(tensor))

    def store(self, tensor: torch.Tensor, region: Region, *, has_arrived: bool = True) -> None:
        """Keep the elements of a value that is being read, unless a run of the tape computes them.

        Without `has_arrived`, a collective may still be writing, so a later read stores them again.
        """
        value = region.value
        if region.arriving is not None:
            region.arriving.stored = elements_of(tensor.untyped_storage(), region.extent).clone()
            if has_arrived:
                region.arriving = None
        elif value.stored is None and not value.is_computed:
            elements = elements_of(tensor.untyped_storage(), region.extent)
            is_numpys = not tensor.untyped_storage().resizable()
            limit = _SMALL_BYTES_OF_NUMPY if is_numpys else SMALL_BYTES
            region.is_shared = value.weight is not None or elements.nbytes > limit
            value.stored = elements if region.is_shared else elements.clone()
            region.is_numpys = is_numpys

    def end_if_stale(self, tensor: torch.Tensor, region: Region) -> bool:
        """End a value if NumPy has written over it since it was copied, and say if it has."""
        is_stale = _is_stale(region, tensor.untyped_storage())
        if is_stale:
            self.end_values(tensor, ())
        return is_stale

    def note_stale_values(self) -> None:
        """Mark all values that NumPy has written over."""
        for known in self._by_key.values():
            for region in known.regions:
                storage = storage_behind(known.pin) if region.is_numpys else None
                if storage is not None and _is_stale(region, storage):
                    region.value.overwritten_at = ()

    def end_values(self, tensor: torch.Tensor, stack: Stack | None = None) -> None:
        """End the values that a write to a dense tensor is about to replace."""
        known = self._by_key.get(storage_key(tensor))
        if known is None:
            return
        extent = extent_of(tensor)
        for region in list(known.regions):
            if region.extent.overlaps(extent):
                known.regions.remove(region)
                region.value.overwritten_at = stack
                _unshare(region)

    def end_storage(self, key: int) -> None:
        """End all values of a storage that is about to be resized, as FSDP does to free weights."""
        known = self._by_key.pop(key, None)
        for region in known.regions if known else ():
            _unshare(region)

    def forget_dependents(self, values: Iterable[Value]) -> None:
        """Forget values and all that follows from them, so that they need not be preserved.

        What is read again afterwards is stored as it is then.
        """
        self._sweep()
        forgotten = set(values)
        current = [region.value for known in self._by_key.values() for region in known.regions]
        for op in ops_leading_to(current):
            if any(read.value in forgotten for read in op.reads):
                forgotten.update(value for value in op.results if value.is_computed)
        for known in self._by_key.values():
            known.regions = [each for each in known.regions if each.value not in forgotten]

    def _known(self, tensor: torch.Tensor) -> _KnownStorage:
        key = storage_key(tensor)
        if key not in self._by_key:
            if len(self._by_key) >= self._sweep_at:
                self._sweep()
            self._by_key[key] = _KnownStorage(pin_storage_key(tensor))
        return self._by_key[key]

    def _sweep(self) -> None:
        self._by_key = {key: each for key, each in self._by_key.items() if not each.pin.expired()}
        self._sweep_at = len(self._by_key) + _SWEEP_STORAGES


def _is_stale(region: Region, storage: torch.UntypedStorage) -> bool:
    stored = region.value.stored
    if stored is None or region.is_shared or not region.is_numpys:
        return False
    return not have_same_bits(stored, elements_of(storage, region.extent))


def _unshare(region: Region) -> None:
    """Copy to the host, since a device may have no room for all the weights that FSDP frees."""
    value = region.value
    if not region.is_shared or value.stored is None:
        return
    region.is_shared = False
    value.stored = value.stored.to("cpu", copy=True)
    # While it generates text, FSDP gathers and frees the same weights for each token.
    if value.weight is not None and len(value.weight.versions) > 1:
        earlier = value.weight.versions[-2].value.stored
        if earlier is not None and earlier.is_cpu and have_same_bits(earlier, value.stored):
            value.stored = earlier
