"""Follows a head's rows back to their samples and positions.

A loss is often given rows that were sliced, flattened, selected or cut into chunks. Going back
through the ops that treat each row alone leads to a tensor that still has an axis for each.
"""

import functools
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, map_reads
from ranktrace._replay.subjects.predictions.heads import Head
from ranktrace._replay.subjects.predictions.lineage import MATRIX_PRODUCTS, SOFTMAXES, Lineage

_MAX_OPS = 40  # a final norm, a head and a cast take about fifteen
_ROW_WISE = (*SOFTMAXES, "_to_copy", "native_layer_norm", "_fused_rms_norm", "native_dropout")


class Grid(NamedTuple):
    """The place of each row in a tensor with two axes besides its features."""

    value: Value | None  # that tensor
    shape: tuple[int, int]
    cells: torch.Tensor  # for each row, its index along each of the two axes


def trace_grids(head: Head, lineage: Lineage) -> list[Grid]:
    """Return the grids of different shapes that a head's rows come from, the nearest first."""
    assert head.class_axis is not None
    read = head.read
    coordinates = list(
        torch.unravel_index(
            torch.arange(read.numel // read.shape[head.class_axis]), head.row_shape or (1,)
        )
    )
    coordinates = coordinates[: len(head.row_shape)]
    if not coordinates:
        return []
    coordinates.insert(head.class_axis, torch.zeros_like(coordinates[0]))
    indices = torch.stack(coordinates, dim=1)
    grids: dict[tuple[int, int], Grid] = {}
    _note_grid(grids, read, indices)
    for _ in range(_MAX_OPS):
        op = read.value.producer
        output = _output_with(op, read.value) if op and read.value.is_computed else None
        if op is None or output is None:
            break
        indices = _indices_in(output, _offsets_of(read, indices))
        _note_grid(grids, output, indices)
        earlier = _step_back(op, output, indices, lineage)
        if earlier is None:
            break
        read, indices = earlier
    return list(grids.values())


def _output_with(op: TapeOp, value: Value) -> Read | None:
    for output in op.outputs:
        if output is not None and output.value is value and output.covers_value:
            return output if output.shape and not output.is_complex else None
    return None


def _offsets_of(read: Read, indices: torch.Tensor) -> torch.Tensor:
    return read.offset + (indices * torch.tensor(read.strides)).sum(1)


def _indices_in(output: Read, offsets: torch.Tensor) -> torch.Tensor:
    strides = torch.tensor(output.strides).clamp(min=1)
    return offsets[:, None] // strides % torch.tensor(output.shape)


def _note_grid(grids: dict[tuple[int, int], Grid], read: Read, indices: torch.Tensor) -> None:
    if len(read.shape) != 3:
        return
    # Each row is followed by its first element, so along the features all indices are zero.
    features = [axis for axis in range(3) if read.shape[axis] > 1 and not indices[:, axis].any()]
    if features:
        first, second = (axis for axis in range(3) if axis != features[-1])
        shape = (read.shape[first], read.shape[second])
        grids.setdefault(shape, Grid(read.value, shape, indices[:, [first, second]]))


def _step_back(
    op: TapeOp, output: Read, indices: torch.Tensor, lineage: Lineage
) -> tuple[Read, torch.Tensor] | None:
    """Return the operand that an op has computed these rows from, and their indices in it."""
    operands = [read for read in op.reads if read.value in lineage.from_inputs]
    if op.name in MATRIX_PRODUCTS:
        if len(operands) == 1 and operands[0].shape[:-1] == output.shape[:-1]:
            indices = indices.clone()
            indices[:, -1] = 0
            return operands[0], indices
    elif op.name in ("index", "index_select"):
        return _before_selection(op, output, indices)
    elif op.name in _ROW_WISE or is_pointwise(op):
        for read in operands:
            if read.shape == output.shape and read.value.is_computed:
                return read, indices
    return None


def _before_selection(
    op: TapeOp, output: Read, indices: torch.Tensor
) -> tuple[Read, torch.Tensor] | None:
    """Select from the rows' numbers as the op has selected from the rows."""
    source = op.arguments["self"]
    others = [read for read in op.reads if read is not source]
    if op.name == "index":
        selected_axes = sum(_axes_taken_by(index) for index in op.arguments["indices"])
    else:
        selected_axes = op.arguments["dim"] % len(source.shape) + 1
    if op.call is None or selected_axes >= len(source.shape) or not others:
        return None
    row_shape = (*source.shape[:-1], 1)
    numbers = torch.arange(source.numel // source.shape[-1], device=output.value.device)
    arguments = {
        name: numbers.view(row_shape) if name == "self" else map_reads(each, Read.contents)
        for name, each in op.arguments.items()
    }
    selected = op.call(arguments)[0].cpu()[..., 0][tuple(indices[:, :-1].T)]
    return source, torch.stack(torch.unravel_index(selected, row_shape), dim=1)


def _axes_taken_by(index: object) -> int:
    if isinstance(index, Read) and index.value.dtype is torch.bool:
        return len(index.shape)
    return 1


def is_pointwise(op: TapeOp) -> bool:
    """Return whether an op computes each element from those at the same place."""
    return op.namespace == "aten" and _is_tagged_pointwise(op.name)


@functools.cache
def _is_tagged_pointwise(name: str) -> bool:
    if name in ("max", "min"):  # these also reduce
        return False
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
