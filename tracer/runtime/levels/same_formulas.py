"""Keeps the level `op` from changing a result.

While a dispatch mode is on, torch's C++ code takes every tensor for a subclass, and computes a few
operators or their gradients by other formulas. Those operators are run with the mode off, under a
`ModeSubstitute`, which still shows the mode each op.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.torch_private.dispatcher import (
    DispatchMode,
    ModeSubstitute,
    has_dispatch_mode,
)
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.tensors import has_torch_dispatch, view_base

# Found by running torch's own samples of every operator with and without a mode. Those for which
# only the allocation of a result differs are left out.
_AFFECTED_OPERATORS = (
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
    """Protect the affected operators from `mode`, for the rest of the process.

    Return None if this version of torch leaves no way to do so.
    """
    if not ModeSubstitute.is_available():
        return None
    substitute = ModeSubstitute(mode)
    for qualified_name in _AFFECTED_OPERATORS:
        name, overload = qualified_name.split(".")
        operator = getattr(getattr(torch.ops.aten, name), overload)
        substitute.intercept(operator, functools.partial(_run_operator, mode, substitute, name))
    return substitute


def _run_operator(
    mode: DispatchMode,
    substitute: ModeSubstitute,
    name: str,
    run: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    """Run one call under the substitute, and arrange for its backward to run there too."""
    if is_compiling() or not has_dispatch_mode(mode) or not _is_affected(name, args):
        return run(substituted=False)

    def before_backward(gradients: tuple[Any, ...]) -> None:
        if not is_compiling() and _are_plain(gradients):
            substitute.take_over()

    hide_from_dynamo(before_backward, callees_too=True)
    result = run(substituted=True)
    output = result[0] if isinstance(result, tuple) else result
    if name.endswith("_"):  # after a change in place to a view, its base's node holds the formula
        output = view_base(output)
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(before_backward)
    return result


def _is_affected(name: str, args: tuple[Any, ...]) -> bool:
    if not _are_plain(args):  # a real subclass gets the other formula without the mode too
        return False
    if name != "matmul":
        return True
    # `matmul` differs only where a batch of one is broadcast.
    left, right = args
    return bool(left.dim() == right.dim() == 3 and not left.is_nested and len(left) != len(right))


def _are_plain(values: tuple[Any, ...]) -> bool:
    return not any(isinstance(each, torch.Tensor) and has_torch_dispatch(each) for each in values)
