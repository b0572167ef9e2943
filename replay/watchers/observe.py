"""Describes live ops and tensors with the records of `records.py`."""

from typing import Any

import torch

from ranktrace._replay.watchers.records import ObservedOp, TensorStats
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.runtime.levels.op_calls import OpCall
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.tensors import coo_parts

# A foreach op has several tensors for each parameter, so the usual limit would be too low.
_MAX_TENSORS = 100_000
# A fault shows this many of its op's inputs.
MAX_DESCRIBED_INPUTS = 4


def observe_op(call: OpCall, number: int) -> ObservedOp:
    """Describe a call, without its tensors. `number` counts the watched ops, from 1."""
    return ObservedOp(
        op=str(call.func),
        module=call.module,
        node=call.node,
        stack=call.stack,
        event=call.event,
        number=number,
    )


def dense_tensors(value: Any) -> list[torch.Tensor]:
    """Return the readable, non-empty tensors in a nested value.

    A sparse tensor is replaced by the dense tensor of its values.
    """
    found = []
    for named in tensors_in(value, most=_MAX_TENSORS):
        tensor = coo_parts(named.tensor)[1] if named.tensor.is_sparse else named.tensor
        if tensor.layout is torch.strided and _has_values(tensor) and tensor.numel():
            found.append(tensor)
    return found


def tensor_stats(tensor: torch.Tensor) -> TensorStats:
    """Measure a tensor exactly. Complex numbers count by their magnitude."""
    values = tensor.abs() if tensor.is_complex() else tensor
    if not values.is_floating_point() or values.itemsize < 2:
        values = values.double()
    is_finite = values.isfinite()
    finite = int(is_finite.count_nonzero())
    nan = int(values.isnan().count_nonzero())
    return TensorStats(
        dtype=dtype_name(tensor.dtype),
        shape=list(tensor.shape),
        min=values.where(is_finite, torch.inf).min().item() if finite else None,
        max=values.where(is_finite, -torch.inf).max().item() if finite else None,
        zeros=int((values == 0).count_nonzero()),
        nan=nan,
        inf=values.numel() - finite - nan,
    )


def input_stats(inputs: list[torch.Tensor]) -> list[TensorStats]:
    """Measure as many of an op's inputs as a fault shows."""
    return [tensor_stats(tensor) for tensor in inputs[:MAX_DESCRIBED_INPUTS]]


def _has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and not tensor.is_quantized and is_readable(tensor)
