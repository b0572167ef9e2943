"""Decides what a tensor becomes on the tape: a read of a weight, or of another value."""

import torch

from ranktrace._replay.subjects.backward.record.flow import GradientFlow
from ranktrace._replay.subjects.backward.record.modules import RunningModules
from ranktrace._replay.subjects.backward.record.storages import (
    Region,
    StorageValues,
    extent_of,
    is_dense,
    read_of,
)
from ranktrace._replay.subjects.backward.tape import Read, Value, Weight
from ranktrace._replay.subjects.backward.torch_private import inner_tensors, is_flat_parameter
from ranktrace._tracer.torch_private.tensors import storage_key, view_base


class TensorReader:
    """Describes tensors, and makes values of those that the tape does not know yet."""

    def __init__(
        self, storages: StorageValues, flow: GradientFlow, modules: RunningModules
    ) -> None:
        self._storages = storages
        self._flow = flow
        self._modules = modules
        self._weights: dict[tuple[int, int], Weight] = {}  # by the leaf's id and the place in it

    def read(self, tensor: torch.Tensor) -> Read:
        """Describe a dense tensor that an op is about to read."""
        region = self._region_of(tensor, tensor)
        self._storages.store(tensor, region)
        return self._as_read(tensor, tensor, region)

    def describe(self, tensor: torch.Tensor) -> Read | None:
        """Describe a tensor that is only handed on, or the local part of a DTensor."""
        inner = inner_tensors(tensor)
        if len(inner) != 1 or not is_dense(inner[0]):
            return None
        region = self._region_of(inner[0], tensor)
        self._storages.store(inner[0], region, has_arrived=False)
        return self._as_read(inner[0], tensor, region)

    def is_weight(self, leaf: torch.Tensor) -> bool:
        """Return whether a leaf has been read as a weight."""
        return (id(leaf), 0) in self._weights

    def add_weight(self, tensor: torch.Tensor, leaf: torch.Tensor) -> Region:
        """Begin a value for the weight that a tensor lies in."""
        whole, part = inner_tensors(leaf)[0], None
        place = self._modules.part_of_flat_parameter(tensor) if is_flat_parameter(leaf) else None
        if place is None:
            holder = self._modules.holder_of(leaf)
        else:
            holder, whole = place
            start = int(whole.storage_offset() - leaf.storage_offset())
            part = slice(start, start + whole.numel())
        is_in_storage = is_dense(whole) and storage_key(whole) == storage_key(tensor)
        if not is_in_storage or not extent_of(whole).contains(extent_of(tensor)):
            # The leaf has been given other `.data` since this view of it was made.
            return self._storages.find(tensor) or self._storages.add_unknown(tensor)
        key = (id(leaf), part.start if part else 0)
        if key not in self._weights:
            name = self._modules.name_of(leaf, holder)
            self._weights[key] = Weight(name, False, leaf, part, holder)
        weight = self._weights[key]
        weight.is_trained |= leaf.requires_grad  # a GAN freezes its critic for a part of the step
        region = self._storages.add(whole, extent_of(whole))
        region.value.weight = weight
        region.value.is_differentiable = True
        weight.versions.append(read_of(whole, region))
        return region

    def _as_read(self, tensor: torch.Tensor, outer: torch.Tensor, region: Region) -> Read:
        value = region.value
        flows = value.dtype.is_floating_point and self._flow.flows(outer, value)
        flows = flows or (_is_resolved_copy(value) and self._flow.is_recording)
        if flows and not value.is_differentiable:
            value.is_differentiable = True
            value.unseen_history = outer.grad_fn or value.unseen_history
        return read_of(tensor, region, flows)

    def _region_of(self, tensor: torch.Tensor, outer: torch.Tensor) -> Region:
        """`outer` is the tensor that autograd knows: the same, or a wrapper around it."""
        region = self._storages.find(tensor)
        if region is not None and self._storages.end_if_stale(tensor, region):
            region = None
        leaf = view_base(outer)
        if region is not None and region.value.weight and region.value.weight.leaf is leaf:
            return region
        if _is_weight(leaf, region):
            return self.add_weight(tensor, leaf)
        return region or self._storages.add_unknown(tensor)


def _is_resolved_copy(value: Value) -> bool:
    """Below autograd, torch replaces a lazily conjugated argument by a copy that needs no grad."""
    op = value.producer
    if op is None or op.name != "clone":
        return False
    return any(read.flows and (read.is_conjugated or read.is_negated) for read in op.reads)


def _is_weight(leaf: torch.Tensor, region: Region | None) -> bool:
    """An input can require grad too, as for a gradient penalty, but it is made in the step."""
    if not leaf.dtype.to_real().is_floating_point:
        return False
    if isinstance(leaf, torch.nn.Parameter):
        return True
    if not leaf.requires_grad or not leaf.is_leaf:
        return False
    if region is None:
        return True
    value = region.value
    return value.producer is None and value.weight is None and not value.is_batch
