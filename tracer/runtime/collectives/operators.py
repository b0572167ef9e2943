"""The operators of c10d, and what the arguments and the callers of one call say about it."""

import sys
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.placement import FlatSlice
from ranktrace._tracer.format.event_details import CollectiveDetails
from ranktrace._tracer.runtime.process.stacks import is_called_by_user
from ranktrace._tracer.runtime.steps.autograd_graph import edges_behind
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.autograd import PatchableEngine

# Between a call such as `dist.all_reduce` and us lie only these modules.
_API_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
# These lie between any caller and us.
_DISPATCHING_MODULES = ("ranktrace.", "torch._ops")


class C10dOperator(NamedTuple):
    """What one operator of c10d does with its arguments."""

    name: str  # in the trace
    sends: str | None  # the names of the arguments that hold the tensors
    receives: str | None
    is_flat: bool = False  # each rank's share lies in one tensor of all shares


OPERATORS = {
    "allreduce_": C10dOperator("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": C10dOperator("all_reduce", "tensors", "tensors"),
    "allgather_": C10dOperator("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": C10dOperator("all_gather", "input_tensor", "output_tensor", is_flat=True),
    "allgather_coalesced_": C10dOperator("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": C10dOperator(
        "all_gather", "inputs", "outputs", is_flat=True
    ),
    "reduce_scatter_": C10dOperator("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": C10dOperator(
        "reduce_scatter", "input_tensor", "output_tensor", is_flat=True
    ),
    "reduce_scatter_tensor_coalesced_": C10dOperator(
        "reduce_scatter", "inputs", "outputs", is_flat=True
    ),
    "alltoall_": C10dOperator("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": C10dOperator("all_to_all", "input", "output"),
    "broadcast_": C10dOperator("broadcast", "tensors", "tensors"),
    "reduce_": C10dOperator("reduce", "tensors", "tensors"),
    "gather_": C10dOperator("gather", "input_tensors", "output_tensors"),
    "scatter_": C10dOperator("scatter", "input_tensors", "output_tensors"),
    "send": C10dOperator("send", "tensors", None),
    "recv_": C10dOperator("recv", None, "tensors"),
    "recv_any_source_": C10dOperator("recv", None, "tensors"),
    "barrier": C10dOperator("barrier", None, None),
    "monitored_barrier_": C10dOperator("barrier", None, None),
}


def describe_call(
    group: str, arguments: dict[str, Any], payload: list[NamedTensor], *, in_backward: bool
) -> CollectiveDetails:
    """Return the details of a call's event. `group` is the label of its process group."""
    is_monitored_barrier = "wait_all_ranks" in arguments
    details: CollectiveDetails = {
        "group": group,
        "async": arguments.get("async_op", not is_monitored_barrier),
    }
    if details["async"] and is_called_by_user(_API_MODULES):
        details["direct"] = True
    if "root_rank" in arguments:
        details["root"] = arguments["root_rank"]
    if "dst" in arguments:
        details["peer"] = arguments["dst"]
    if "src" in arguments:
        details["peer"] = arguments["src"]
    if "tag" in arguments:
        details["tag"] = arguments["tag"]
    if "reduce_op" in arguments:
        details["op"] = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name.lower()
    if not payload:
        return details
    first = payload[0].tensor
    details["dtype"] = dtype_name(first.dtype)
    details["shape"] = list(first.shape)
    details["elements"] = sum(named.tensor.numel() for named in payload)
    details["requires_grad"] = any(named.tensor.requires_grad for named in payload)
    if details["requires_grad"] and not in_backward:
        details["grad"] = torch.is_grad_enabled()
        details["edges"] = edges_behind(first)
        details["producer"] = type(first.grad_fn).__name__
    return details


def comes_from_python() -> bool:
    """Return whether Python issued this call, and not the C++ behind DDP, DTensor or compiling."""
    module = _calling_module()
    return module in _API_MODULES or (module is not None and not module.startswith("torch."))


def comes_through_api() -> bool:
    """Return whether a function such as `dist.all_reduce` made this call."""
    return _calling_module() in _API_MODULES


def hides_its_work() -> bool:
    """Return whether the caller is C++ that gives its Work to no Python code."""
    module = _calling_module()
    return module is None or module.startswith("torch._inductor.")


def _calling_module() -> str | None:
    """Return the module that called into the dispatcher.

    That is None for autograd's engine, and for another operator such as a functional collective.
    """
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code is PatchableEngine.run_backward.__code__:
            return None
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_DISPATCHING_MODULES):
            return module
        operator = frame.f_locals.get("self") if module == "torch._ops" else None
        if operator is not None and not str(operator).startswith("c10d."):
            return None
    return None


def place_shares(
    shares: list[NamedTensor], wholes: list[NamedTensor], rank: int
) -> list[NamedTensor]:
    """Give this rank's shares their places in the wholes, so that their sketches add up."""
    placed = []
    for share, whole in zip(shares, wholes, strict=True):
        size = share.tensor.numel()
        total = whole.tensor.numel()
        fits = (rank + 1) * size <= total
        placed.append(share._replace(placement=FlatSlice((total,), rank * size) if fits else None))
    return placed
