"""The signs that a custom backward departs from the derivative on purpose.

Each function returns a phrase that follows the Function's name, or "" if there is no such sign.
"""

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, reads_in

# Their derivative is zero, so whoever trains through them needs a surrogate.
_STEPPING_OPS = frozenset(
    {"round", "floor", "ceil", "trunc", "floor_divide", "sign", "sgn", "heaviside", "bucketize"}
    | {"searchsorted", "bernoulli", "multinomial", "poisson"}
)
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne"})
# Their derivative is zero for some elements, depending on those elements.
_SATURATING_OPS = _COMPARISONS | frozenset(
    {"relu", "threshold", "hardtanh", "hardsigmoid", "hardshrink", "softshrink", "clamp"}
    | {"clamp_min", "clamp_max", "maximum", "minimum", "topk", "kthvalue", "sort"}
)
# The share of equal elements above which a forward is the identity, or a backward passes through.
_NEARLY_ALL = 0.999


def sign_in_call(call: FunctionCall, position: int) -> str:
    """Look at what the Function's forward and backward have done."""
    argument = call.arguments[position]
    if call.communicates:
        return "communicates with other ranks"
    if call.limits_gradient or (call.limits_with and not _saturates(call)):
        return f"limits its gradient with `{call.limits_with}`"
    if call.writes_state and argument.value.weight is not None:
        return "stores a weight's gradient itself"
    if any(_is_step(op, call) for op in call.ops):
        return "rounds or thresholds in its forward"
    return ""


def sign_in_tensors(
    call: FunctionCall, position: int, argument: torch.Tensor, outputs: dict[int, torch.Tensor]
) -> str:
    """Look at one argument, the outputs that got a gradient, and the gradients."""
    assert call.received is not None
    assert call.returned is not None
    if any(_are_equal(argument, output) for output in outputs.values()):
        return "is the identity in its forward"
    returned = call.returned.get(position)
    if returned is not None and any(_are_equal(returned, each) for each in call.received.values()):
        return "passes its gradient straight through"
    return ""


def sign_in_derivative(call: FunctionCall, claimed: torch.Tensor, true: torch.Tensor) -> str:
    """Look at the gradient of one argument, beside the derivative of the taped ops."""
    if not true.any():
        return "is flat in its forward"
    if _saturates(call) and claimed[true == 0].any():
        return "gives a gradient where its forward is flat"
    used = {read.value for op in call.ops for read in op.reads}
    used.update(output.value for output in call.outputs if output)
    for read in reads_in(call.arguments):
        if read.value.dtype.is_floating_point and read.value not in used:
            return "has an argument that only its backward uses"  # as for feedback alignment
    return ""


def _saturates(call: FunctionCall) -> bool:
    """A backward may clamp an input just because its forward does."""
    return any(op.name in _SATURATING_OPS and op.flows for op in call.ops)


def _is_step(op: TapeOp, call: FunctionCall) -> bool:
    if not op.flows or (op.name in ("sign", "sgn") and _only_restores_sign(op, call)):
        return False
    if op.name in _STEPPING_OPS or "quantize" in op.name or op.arguments.get("rounding_mode"):
        return True
    if op.name in ("_to_copy", "copy"):
        return any(
            not each.dtype.is_floating_point or each.dtype.itemsize == 1 for each in op.results
        )
    return op.name in _COMPARISONS and _becomes_number(op, call)


def _only_restores_sign(sign: TapeOp, call: FunctionCall) -> bool:
    """Whether each sign is multiplied by a magnitude of its own, as in `sign(x) * sqrt(abs(x))`."""
    if any(output and output.value in sign.results for output in call.outputs):
        return False
    for op in call.ops:
        others = [read for read in op.reads if read.value not in sign.results]
        if len(others) < len(op.reads):
            lengths = [read.value.length for read in others if read.flows]
            if op.name != "mul" or lengths != [sign.results[0].length]:
                return False
    return True


def _becomes_number(comparison: TapeOp, call: FunctionCall) -> bool:
    """Whether a comparison is used as a spike is, and not only to select or mask elements."""
    spikes = set(comparison.results)
    for op in call.ops:
        if not any(read.value in spikes for read in op.reads):
            continue
        if op.name in ("add", "sub") and op.flows:
            return True
        if not op.flows:
            spikes.update(op.results)
    return any(_is_float(output) and output.value in spikes for output in call.outputs if output)


def _is_float(read: Read) -> bool:
    return read.value.dtype.is_floating_point


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.numel() != second.numel():
        return False
    is_equal = first.reshape(-1) == second.reshape(-1).to(first.dtype)
    return bool(is_equal.float().mean() >= _NEARLY_ALL)
