"""Decides what an op becomes on the tape."""

from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.subjects.backward.record.flow import GradientFlow
from ranktrace._replay.subjects.backward.record.modules import RunningModules
from ranktrace._replay.subjects.backward.record.reader import TensorReader
from ranktrace._replay.subjects.backward.record.rerunnable import (
    UNDECLARED_WRITES,
    GeneratorStates,
    map_tensors,
    operator_call,
    outputs_of,
    tensors_among,
)
from ranktrace._replay.subjects.backward.record.storages import (
    SMALL_BYTES,
    Region,
    StorageValues,
    extent_of,
    is_dense,
    read_of,
)
from ranktrace._replay.subjects.backward.tape import Read, TapeOp
from ranktrace._replay.subjects.backward.torch_private import (
    OperatorSchema,
)
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.torch_private.tensors import storage_key

# The results of these ops are uninitialised memory.
ALLOCATING_OPS = ("empty", "new_empty")
# Parts of the names of random ops that compute with what they draw. Others only draw.
_FUSED_RANDOM_OPS = ("dropout", "attention", "rrelu", "rnn", "lstm", "gru")

FinishOp = Callable[[Any], None]  # is given the op's result


class Taper:
    """Builds the ops and values of one step."""

    def __init__(self, catalog: ModelCatalog) -> None:
        self.storages = StorageValues()
        self.flow = GradientFlow()
        self.modules = RunningModules(catalog)
        self.reader = TensorReader(self.storages, self.flow, self.modules)
        self.op_count = 0

    def new_op(self, name: str, namespace: str, arguments: dict[str, Any]) -> TapeOp:
        """Make an op at the program's current line."""
        op = TapeOp(self.op_count, name, namespace, arguments, self.modules.path, current_stack())
        op.is_local_part = self.flow.is_inside_wrapper_op
        self.op_count += 1
        return op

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
                op.overwritten[position] = self.reader.read(tensor)
                regions_before[position] = self.storages.find(tensor)
        undeclared = []
        if given.get("training"):
            undeclared = [given.get(name) for name in UNDECLARED_WRITES]
        for tensor in filter(is_dense, tensors_among(written)):
            self.storages.end_values(tensor, op.stack)
        for tensor in filter(is_dense, tensors_among(undeclared)):
            self.storages.end_values(tensor)
        argument_keys = {storage_key(tensor) for tensor in tensors if is_dense(tensor)}

        sparse_history = next((t.grad_fn for t in tensors if t.grad_fn and not is_dense(t)), None)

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
            for value in op.results:
                value.unseen_history = sparse_history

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
        return self.reader.read(tensor) if is_dense(tensor) else tensor.detach()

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
