"""Decides what an op, and each tensor that it reads, becomes on the tape."""

from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.subjects.backward.flow import GradientFlow
from ranktrace._replay.subjects.backward.modules import NamedWeight, RunningModules
from ranktrace._replay.subjects.backward.rerunnable import (
    UNDECLARED_WRITES,
    GeneratorStates,
    map_tensors,
    operator_call,
    outputs_of,
    tensors_among,
)
from ranktrace._replay.subjects.backward.storages import (
    SMALL_BYTES,
    Region,
    StorageValues,
    extent_of,
    is_dense,
    read_of,
)
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Weight
from ranktrace._replay.subjects.backward.torch_private import (
    OperatorSchema,
    inner_tensors,
    is_flat_parameter,
)
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.torch_private.tensors import storage_key, view_base

# The results of these ops are uninitialised memory.
ALLOCATING_OPS = ("empty", "new_empty")
# Parts of the names of random ops that compute with what they draw. Others only draw.
_FUSED_RANDOM_OPS = ("dropout", "attention", "rrelu", "rnn", "lstm", "gru")

FinishOp = Callable[[Any], None]  # is given the op's result


class Taper:
    """Builds the tape of one step.

    It holds no list of ops. Each value refers to the op that made it, so what leads to no living
    tensor can be collected.
    """

    def __init__(self, catalog: ModelCatalog) -> None:
        self.storages = StorageValues()
        self.flow = GradientFlow()
        self.modules = RunningModules(catalog)
        self.op_count = 0
        self._weights: dict[tuple[int, int], Weight] = {}  # by the leaf's id and the place in it

    # Reads

    def read(self, tensor: torch.Tensor) -> Read:
        """Describe a dense tensor that an op is about to read."""
        region = self._region_of(tensor, tensor)
        self.storages.store(tensor, region)
        return self._as_read(tensor, tensor, region)

    def describe(self, tensor: torch.Tensor) -> Read | None:
        """Describe a tensor that is only handed on, or the local part of a DTensor."""
        inner = inner_tensors(tensor)
        if len(inner) != 1 or not is_dense(inner[0]):
            return None
        region = self._region_of(inner[0], tensor)
        self.storages.store(inner[0], region, has_arrived=False)
        return self._as_read(inner[0], tensor, region)

    def _as_read(self, tensor: torch.Tensor, outer: torch.Tensor, region: Region) -> Read:
        value = region.value
        flows = value.dtype.is_floating_point and self.flow.flows(outer, value)
        if flows and not value.is_differentiable:
            value.is_differentiable = True
            value.unseen_history = outer.grad_fn
        return read_of(tensor, region, flows)

    def _region_of(self, tensor: torch.Tensor, outer: torch.Tensor) -> Region:
        """`outer` is the tensor that autograd knows: the same, or a wrapper around it."""
        region = self.storages.find(tensor)
        if region is not None and self.storages.is_stale(tensor, region):
            self.storages.end_values(tensor)
            region = None
        leaf = view_base(outer)
        if region is not None and region.value.weight and region.value.weight.leaf is leaf:
            return region
        if isinstance(leaf, torch.nn.Parameter) and tensor.dtype.to_real().is_floating_point:
            return self._add_weight(tensor, leaf)
        is_older = region is None or not (region.value.producer or region.value.is_batch)
        if (
            leaf.requires_grad
            and leaf.is_leaf
            and is_older
            and not (region and region.value.weight)
        ):
            return self._add_weight(tensor, leaf)
        return region or self.storages.add_unknown(tensor)

    def _add_weight(self, tensor: torch.Tensor, leaf: torch.Tensor) -> Region:
        named = self.modules.part_of_flat_parameter(tensor) if is_flat_parameter(leaf) else None
        part = None
        if named is None:
            named = NamedWeight(self.modules.name_of(leaf), inner_tensors(leaf)[0])
        else:
            start = int(named.tensor.storage_offset() - leaf.storage_offset())
            part = slice(start, start + named.tensor.numel())
        whole = named.tensor
        is_inside = is_dense(whole) and storage_key(whole) == storage_key(tensor)
        if not is_inside or not extent_of(whole).contains(extent_of(tensor)):
            return self.storages.find(tensor) or self.storages.add_unknown(tensor)
        key = (id(leaf), part.start if part else 0)
        weight = self._weights.setdefault(key, Weight(named.name, leaf.requires_grad, leaf, part))
        weight.is_trained |= leaf.requires_grad  # a GAN freezes its critic for a part of the step
        region = self.storages.add(whole, extent_of(whole))
        region.value.weight = weight
        region.value.is_differentiable = True
        weight.versions.append(read_of(whole, region))
        return region

    # Ops

    def new_op(self, name: str, namespace: str, arguments: dict[str, Any]) -> TapeOp:
        """Make an op at the program's current line."""
        self.op_count += 1
        stack = current_stack()
        return TapeOp(self.op_count - 1, name, namespace, arguments, self.modules.path, stack)

    def begin_op(
        self, operator: Any, schema: OperatorSchema, given: dict[str, Any]
    ) -> tuple[TapeOp, FinishOp]:
        """Tape the arguments of an op that is about to run."""
        written = [given[name] for name in schema.written if name in given]
        op = self.new_op(schema.name, schema.namespace, {})
        tensors = tensors_among(given.values())
        if not self._updates_lasting_state(tensors_among(written), tensors):
            self._read_arguments(op, schema, given)
        states = None
        if op.arguments and _is_run_again(schema):
            if schema.is_random or schema.namespace != "aten":
                states = GeneratorStates(tensors, given.get("generator"))
            omitted = frozenset(schema.defaults.keys() - given.keys())
            op.call = operator_call(operator, schema, omitted, states)
        regions_before = {}
        for position, tensor in enumerate(tensors_among(written)):
            if op.arguments and is_dense(tensor):
                op.overwritten[position] = self.read(tensor)
                regions_before[position] = self.storages.find(tensor)
        undeclared = []
        if given.get("training"):
            undeclared = [given.get(name) for name in UNDECLARED_WRITES]
        for tensor in filter(is_dense, tensors_among(written)):
            self.storages.end_values(tensor, op.stack)
        for tensor in filter(is_dense, tensors_among(undeclared)):
            self.storages.end_values(tensor)
        argument_keys = {storage_key(tensor) for tensor in tensors if is_dense(tensor)}

        def finish(result: Any) -> None:
            if states is not None:
                states.forget_unused()
            written_count = len(tensors_among(written))
            for position, output in enumerate(outputs_of(written, result)):
                if not isinstance(output, torch.Tensor) or not is_dense(output):
                    op.outputs.append(None)
                elif position < written_count:
                    self._add_written(op, output, regions_before.get(position))
                elif storage_key(output) in argument_keys:  # as of `_unsafe_view`
                    op.outputs.append(None)
                else:
                    self.add_output(op, output, self._region_made_by(op, output))

        return op, finish

    def add_output(self, op: TapeOp, tensor: torch.Tensor, region: Region) -> None:
        """Append a tensor to an op's outputs."""
        value = region.value
        value.is_computed = op.call is not None and value.dtype.is_floating_point
        flows = value.is_computed and op.flows
        if flows:
            value.is_differentiable = True
            self.flow.note_flowing([value])
        op.outputs.append(read_of(tensor, region, flows))

    def _read_arguments(self, op: TapeOp, schema: OperatorSchema, given: dict[str, Any]) -> None:
        op.arguments = dict(schema.defaults)
        for name, argument in given.items():
            is_shape_only = name == "self" and takes_only_shape(schema)
            if name not in schema.out_arguments and not is_shape_only:
                op.arguments[name] = map_tensors(argument, self._read_or_keep)

    def _read_or_keep(self, tensor: torch.Tensor) -> Read | torch.Tensor:
        """A sparse or empty tensor stays among the arguments as it is."""
        return self.read(tensor) if is_dense(tensor) else tensor.detach()

    def _updates_lasting_state(
        self, written: list[torch.Tensor], tensors: list[torch.Tensor]
    ) -> bool:
        """Whether it writes to a large tensor from before the step, as to an average of weights.

        Taping what such an op reads would take a copy of that tensor.
        """
        if not written or (self.flow.is_recording and any(each.requires_grad for each in tensors)):
            return False
        for tensor in filter(is_dense, written):
            is_large = tensor.untyped_storage().nbytes() > SMALL_BYTES
            if is_large and not self.storages.is_from_step(tensor):
                region = self.storages.find(tensor)
                if region is None or not (region.value.is_batch or region.value.is_computed):
                    return True
        return False

    def _add_written(self, op: TapeOp, tensor: torch.Tensor, before: Region | None) -> None:
        position = len(op.outputs)
        if before is None or not before.extent.contains(extent_of(tensor)):  # `out` was resized
            op.overwritten.pop(position, None)
            self.add_output(op, tensor, self.storages.add(tensor, extent_of(tensor), op))
            return
        region = self.storages.find(tensor)
        if region is None or region.value.producer is not op:
            region = self.storages.add(tensor, before.extent, op)
        self.add_output(op, tensor, region)
        if region.value.is_computed and before.value.is_differentiable:
            region.value.is_differentiable = True

    def _region_made_by(self, op: TapeOp, tensor: torch.Tensor) -> Region:
        region = self.storages.find(tensor)
        if region is not None and region.value.producer is op:  # two outputs share a storage
            return region
        return self.storages.add_allocated(tensor, op)


def takes_only_shape(schema: OperatorSchema) -> bool:
    """Return whether an op, such as `zeros_like`, ignores the elements of its first argument."""
    return schema.name.endswith("_like") or schema.name.startswith("new_")


def _is_run_again(schema: OperatorSchema) -> bool:
    if schema.name.startswith(ALLOCATING_OPS) or takes_only_shape(schema):
        return False
    return not schema.is_random or any(part in schema.name for part in _FUSED_RANDOM_OPS)
