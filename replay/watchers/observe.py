"""Describes an op and its tensors as JSON, for the supervisor."""

from typing import Any

import torch

from ranktrace._replay.mailbox import Sighting
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.tensors import is_readable
from ranktrace._tracer.runtime.levels.op_calls import OpCall
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.tensors import coo_parts

_MOST_TENSORS = 100_000  # a foreach op has some for each parameter


def sighting(call: OpCall, number: int) -> Sighting:
    """`number` counts the watched ops, from 1."""
    where = {"module": call.module, "stack": call.stack, "node": call.node}
    return {"op": str(call.func), "event": call.event, "number": number, **where}


def plain_tensors(value: Any) -> list[torch.Tensor]:
    """Dense ones that have elements. A sparse tensor stands for its values."""
    found = (named.tensor for named in tensors_in(value, most=_MOST_TENSORS))
    dense = (coo_parts(each)[1] if each.is_sparse else each for each in found)
    return [t for t in dense if t.layout is torch.strided and _has_values(t) and t.numel()]


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """The range is that of the finite elements."""
    values = tensor.abs() if tensor.is_complex() else tensor
    if not values.is_floating_point() or values.itemsize < 2:
        values = values.double()
    is_finite = values.isfinite()
    finite, nan = int(is_finite.count_nonzero()), int(values.isnan().count_nonzero())
    return {
        "dtype": dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "min": values.where(is_finite, torch.inf).min().item() if finite else None,
        "max": values.where(is_finite, -torch.inf).max().item() if finite else None,
        "zeros": int((values == 0).count_nonzero()),
        "nan": nan,
        "inf": values.numel() - finite - nan,
    }


def _has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and not tensor.is_quantized and is_readable(tensor)
