"""The private torch APIs that only capsules use, so that a torch release breaks only this file."""

import functools
from typing import Any

import torch

_C: Any = torch._C

# The class whose `__call__` runs the kernels that Inductor generated, and its module.
COMPILED_GRAPH_MODULE = "torch._inductor.output_code"
COMPILED_GRAPH_CLASS = "CompiledFxGraph"


def argument_names(operator: Any) -> list[str]:
    """Return the names of an operator's parameters, from its schema."""
    return [argument.name for argument in operator._schema.arguments]


def set_deterministic(wanted: bool) -> None:
    """Turn deterministic algorithms on or off.

    The public function imports Inductor, which takes seconds and writes a cache folder.
    """
    _C._set_deterministic_algorithms(wanted, warn_only=True)


@functools.cache
def aten_operator(name: str) -> Any:
    """Return the operator with a name such as aten.add.Tensor, or None if this torch lacks it.

    TorchScript's own operators, as on lists, have no kernel in the dispatcher and give None too.
    """
    _, packet, overload = name.split(".")
    qualified = f"aten::{packet}" if overload == "default" else f"aten::{packet}.{overload}"
    if qualified not in _dispatcher_op_names():
        return None
    return getattr(getattr(torch.ops.aten, packet), overload)


@functools.cache
def _dispatcher_op_names() -> frozenset[str]:
    return frozenset(_C._dispatch_get_all_op_names())
