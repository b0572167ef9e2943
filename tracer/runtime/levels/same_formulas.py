"""Keeps the level `op` from changing a result.

While a dispatch mode is on, torch's C++ code takes every tensor for a subclass, and computes a few
operators or their gradients by other formulas. Those run with the mode off, under its substitute.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.torch_private.tensors import (
    DispatchMode,
    ModeSubstitute,
    has_dispatch_mode,
    has_torch_dispatch,
    hide_from_dynamo,
    view_base,
)

# Found by running torch's own samples of every operator with and without a mode. Those for which
# only the allocation of a result differs are left out.
_OPERATORS = (
    "cumprod.default",
    "cumprod_.default",
    "ctc_loss.Tensor",
    "linalg_eig.default",
    "_linalg_eigh.default",
    "linalg_eigvals.default",
    "linalg_eigvalsh.default",
    "linalg_householder_product.default",
    "linalg_matrix_exp.default",
    "linalg_svdvals.default",
    "masked_fill.Tensor",
    "masked_fill_.Tensor",
    "matmul.default",
    "max.default",
    "median.default",
    "min.default",
    "nanmedian.default",
    "ormqr.default",
    "prod.default",
    "prod.dim_int",
)


@functools.cache
def keep_formulas(mode: DispatchMode) -> ModeSubstitute | None:
    """For the rest of the process. None if this version of torch leaves no way to."""
    if not ModeSubstitute.is_available():
        return None
    substitute = ModeSubstitute(mode)
    for name in _OPERATORS:
        packet, overload = name.split(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload)
        substitute.intercept(operator, functools.partial(_run, mode, substitute, packet))
    return substitute


def _run(
    mode: DispatchMode,
    substitute: ModeSubstitute,
    name: str,
    run: Callable[[bool], Any],
    args: tuple[Any, ...],
) -> Any:
    if is_compiling() or not has_dispatch_mode(mode) or not _is_affected(name, args):
        return run(False)

    def before_backward(gradients: tuple[Any, ...]) -> None:
        if not is_compiling() and _are_plain(gradients):
            substitute.take_over()

    hide_from_dynamo(before_backward, callees_too=True)
    result = run(True)
    first = result[0] if isinstance(result, tuple) else result
    # After a change in place to a view, the node that holds the formula is its base's.
    node = view_base(first).grad_fn if name.endswith("_") else first.grad_fn
    if node is not None:
        node.register_prehook(before_backward)
    return result


def _is_affected(name: str, args: tuple[Any, ...]) -> bool:
    if not _are_plain(args):
        return False
    if name == "matmul":  # only where a batch of one is broadcast
        left, right = args
        return bool(
            left.dim() == right.dim() == 3 and not left.is_nested and len(left) != len(right)
        )
    return True


def _are_plain(values: tuple[Any, ...]) -> bool:
    return not any(isinstance(each, torch.Tensor) and has_torch_dispatch(each) for each in values)
