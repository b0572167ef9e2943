"""Tapes a collective as this rank's part plus a constant, so that a run issues none.

The result is what the step received, plus the change in what this rank sends to itself. A
collective through which no gradient flows, such as FSDP's gathering of weights, is a constant.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.backward.record.rerunnable import tensors_among
from ranktrace._replay.subjects.backward.record.storages import extent_of, is_dense, read_of
from ranktrace._replay.subjects.backward.record.taper import FinishOp, Taper
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value
from ranktrace._replay.subjects.backward.torch_private import (
    OperatorSchema,
    process_group_of,
    reduction_of,
)

# Prefixes of operators' namespaces. `fsdp` packs and unpacks the buffers of collectives.
_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "symm_mem")
_WAITING_OPS = ("wait_tensor", "_wrap_tensor_autograd")


class _OwnPart(NamedTuple):
    """The elements that a rank sends to itself, in the flattened input and output."""

    sent: slice
    received: slice
    factor: float = 1.0


def is_collective(schema: OperatorSchema) -> bool:
    """Return whether an operator communicates, or belongs to one that does."""
    return schema.namespace.startswith(_NAMESPACES)


def only_waits(schema: OperatorSchema) -> bool:
    """Return whether an operator of collectives only hands on its argument."""
    return schema.name in _WAITING_OPS


def received_tensors(schema: OperatorSchema, given: dict[str, Any]) -> list[torch.Tensor]:
    """Return the arguments that a collective writes. c10d's schemas say that only by name."""
    if schema.namespace != "c10d":
        return tensors_among(given.get(name) for name in schema.written)
    if schema.name == "send":
        return []
    return tensors_among(each for name, each in given.items() if not name.startswith("input"))


def begin_collective(
    taper: Taper, schema: OperatorSchema, given: dict[str, Any]
) -> tuple[TapeOp, FinishOp]:
    """Tape a collective that is about to be issued."""
    op = taper.new_op(schema.name, "collective", {})
    written = list(filter(is_dense, received_tensors(schema, given)))
    inputs = tensors_among(each for name, each in given.items() if name.startswith("input"))
    sent = [tensor for tensor in inputs or written if is_dense(tensor)]
    is_flowing = False
    if len(sent) == 1:
        region = taper.storages.find(sent[0])
        is_flowing = taper.flow.flows(sent[0], region.value if region else None)
    if is_flowing:
        op.arguments = {"input": taper.reader.read(sent[0]), "sent": _copy_of(sent[0])}
    around = {id(tensor): taper.storages.find(tensor) for tensor in written}
    if is_flowing and not inputs:
        op.overwritten[0] = op.arguments["input"]
    for tensor in written:
        taper.storages.end_values(tensor)

    def finish(result: Any) -> None:
        outputs = written or list(filter(is_dense, tensors_among([result])))
        own = _own_output(schema.name, given, outputs) if is_flowing else None
        part = None if own is None else _own_part(schema.name, given, sent[0], own)
        if own is None or part is None:
            op.arguments.clear()
            op.overwritten.clear()
        else:
            op.call = functools.partial(_call, part)
            outputs.sort(key=lambda tensor: tensor is not own)
        for tensor in outputs:
            before = around.get(id(tensor))
            extent = before.extent if before and op.overwritten else extent_of(tensor)
            region = taper.storages.add(tensor, extent, op)
            region.arriving = region.value
            if tensor is own and op.call is not None:
                taper.add_output(op, tensor, region)
                region.arriving = Value(extent.dtype, tensor.device, region.value.length)
                received = read_of(tensor, region)
                op.arguments["received"] = _with_value(received, region.arriving)
            else:
                op.outputs.append(read_of(tensor, region))

    return op, finish


def _copy_of(tensor: torch.Tensor) -> Read:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    flat = torch.view_as_real(copy).view(-1) if copy.is_complex() else copy.view(-1)
    value = Value(flat.dtype, flat.device, len(flat), stored=flat)
    width = len(flat) // copy.numel()
    strides = tuple(width * stride for stride in copy.stride())
    return Read(value, tuple(copy.shape), strides, 0, is_complex=copy.is_complex())


def _with_value(read: Read, value: Value) -> Read:
    return Read(value, read.shape, read.strides, read.offset, is_complex=read.is_complex)


def _own_output(
    name: str, given: dict[str, Any], outputs: list[torch.Tensor]
) -> torch.Tensor | None:
    """Return the output in which this rank's own part arrives."""
    if len(outputs) == 1:
        return outputs[0]
    if name == "allgather" and len(outputs) == process_group_of(given).size():
        return outputs[int(process_group_of(given).rank())]
    return None


def _own_part(
    name: str, given: dict[str, Any], sent: torch.Tensor, received: torch.Tensor
) -> _OwnPart | None:
    """Return None for a collective whose result is taken for a constant, such as a maximum."""
    kind = name.replace("_", "")
    find: Callable[[dict[str, Any], int, int, torch.Tensor], _OwnPart | None]
    if kind == "allgather":
        return _OwnPart(slice(None), slice(None))
    if kind in ("allgatherbase", "allgatherintotensor"):
        find = _gathered_part
    elif kind in ("allreduce", "reducescatterbase", "reducescattertensor"):
        find = functools.partial(_reduced_part, received.numel())
    elif kind in ("alltoallbase", "alltoallsingle"):
        find = _exchanged_part
    else:
        return None
    group = process_group_of(given)
    return find(given, group.rank(), group.size(), sent)


def _gathered_part(_given: dict[str, Any], rank: int, _ranks: int, sent: torch.Tensor) -> _OwnPart:
    return _OwnPart(slice(None), slice(rank * sent.numel(), (rank + 1) * sent.numel()))


def _reduced_part(
    length: int, given: dict[str, Any], rank: int, ranks: int, sent: torch.Tensor
) -> _OwnPart | None:
    factor = {"sum": 1.0, "avg": 1 / ranks}.get(reduction_of(given))
    if factor is None:
        return None
    start = rank * length if length < sent.numel() else 0
    return _OwnPart(slice(start, start + length), slice(None), factor)


def _exchanged_part(given: dict[str, Any], rank: int, ranks: int, sent: torch.Tensor) -> _OwnPart:
    row = sent.numel() // len(sent)
    places = []
    for name in ("input_split_sizes", "output_split_sizes"):
        sizes = given.get(name) or [len(sent) // ranks] * ranks
        places.append(slice(row * sum(sizes[:rank]), row * sum(sizes[: rank + 1])))
    return _OwnPart(places[0], places[1])


def _call(part: _OwnPart, arguments: dict[str, Any]) -> list[Any]:
    change = (arguments["input"] - arguments["sent"]).reshape(-1)[part.sent]
    received = arguments["received"]
    result = received.reshape(-1).to(change.dtype, copy=True)
    # An infinite element, as of a masked logit, has not changed.
    result[part.received] += part.factor * change.nan_to_num(0.0)
    return [result.view(received.shape)]
