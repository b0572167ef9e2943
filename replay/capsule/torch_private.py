"""The private torch APIs that only capsules use."""

import functools
from typing import Any

import torch

_C: Any = torch._C

# The module and the class whose `__call__` runs the kernels that Inductor generated.
COMPILED_GRAPH = ("torch._inductor.output_code", "CompiledFxGraph")


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def set_deterministic(wanted: bool) -> None:
    """The public function imports Inductor, which takes seconds and writes a cache folder."""
    _C._set_deterministic_algorithms(wanted, warn_only=True)


@functools.cache
def aten_operator(name: str) -> Any:
    """None unless this torch has such a kernel. TorchScript's own, as for lists, are none."""
    _, packet, overload = name.split(".")
    qualified = f"aten::{packet}" + ("" if overload == "default" else f".{overload}")
    if qualified not in _dispatched():
        return None
    return getattr(getattr(torch.ops.aten, packet), overload)


@functools.cache
def _dispatched() -> frozenset[str]:
    return frozenset(_C._dispatch_get_all_op_names())
