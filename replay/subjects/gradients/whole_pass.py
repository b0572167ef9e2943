"""Compares the gradient that each weight got with the tape's."""

from dataclasses import dataclass
from typing import Any

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.tape import Read, Value, Weight
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.gradients.function_check import (
    check_functions,
    is_checkpoint,
    is_torchs,
)
from ranktrace._replay.subjects.gradients.weight_errors import (
    folded_gradients,
    relative_errors,
    tolerances_for,
    versions_of,
    weights_behind,
)
from ranktrace._replay.verify.experiment import CannotRun

_MODULE_HOOK = "BackwardHookFunction"  # its node has the hooks of `register_full_backward_hook`


@dataclass
class WeightComparison:
    """What came of comparing the weights' gradients."""

    errors: dict[Weight, float]  # of those that were compared, the worst first
    left_out: dict[str, list[Weight]]  # the others, by what lies between them and the loss


def require_gradients(backward: TapedBackward) -> None:
    """Raise `CannotRun` if what the program's backward pass computed is not known."""
    if not backward.real.is_watched:
        raise CannotRun("the gradients come from torch.func, where no hook sees them")


def compare_weights(backward: TapedBackward) -> WeightComparison:
    """Compare the gradients of all weights for which the tape has every path to the loss."""
    remaining = backward.real.asked_for
    left_out = {}
    for reason, excluded in _exclusions(backward).items():
        if any(weight in excluded for weight in remaining):
            left_out[reason] = [weight for weight in remaining if weight in excluded]
            remaining = [weight for weight in remaining if weight not in excluded]
    if not remaining:
        return WeightComparison({}, left_out)
    run = backward.run([backward.loss], track=versions_of(remaining), cut_stopped=True)
    expected = folded_gradients(run, {backward.loss: backward.seed}, remaining)
    errors = relative_errors(backward.real.gradients, expected, tolerances_for(backward).floor)
    if not_finite := [weight for weight in remaining if weight not in errors]:
        left_out["a gradient that is not finite"] = not_finite
    return WeightComparison(errors, left_out)


def _exclusions(backward: TapedBackward) -> dict[str, set[Weight]]:
    shared: list[Value] = []
    for op in backward.ops:
        if op.namespace == "collective" or op.is_local_part:
            shared += [read.value for read in op.reads if read.flows]
    leaf_ids = _leaves_behind([value.unseen_history for value in backward.readers])
    return {
        "a collective": set(weights_behind(shared)),
        "a hook that changes the gradient": set(weights_behind(backward.real.hooked)),
        "a custom backward that is not the derivative": set(weights_behind(_departures(backward))),
        "an op that is not on the tape": {w for w in backward.weights if id(w.leaf) in leaf_ids},
    }


def _departures(backward: TapedBackward) -> list[Value]:
    """Return the arguments of the Functions that are not known to return the derivative."""
    checks = {check.call: check for check in backward.shared(check_functions)}
    right_by_line: dict[object, set[int]] = {}  # the judged calls stand for all from their line
    for call in backward.function_calls:
        if call in checks:
            right = checks[call].agreeing
        elif call.received is not None and is_torchs(call):
            right = set(range(len(call.arguments))) if _passes_on(call) else set()
        else:
            continue
        line = (call.function, call.stack)
        right_by_line[line] = right & right_by_line.get(line, right)
    values = []
    for call in backward.function_calls:
        if not call.ran_backward or is_checkpoint(call):
            continue
        right = right_by_line.get((call.function, call.stack), set())
        if call.is_opaque and not call.has_harmless_backward:
            right = set()
        for position, argument in enumerate(call.arguments):
            if isinstance(argument, Read) and argument.flows and position not in right:
                values.append(argument.value)
    return values


def _passes_on(call: FunctionCall) -> bool:
    """Whether a Function hands its arguments on and their gradients back, as FSDP's does."""
    if any(op.name != "clone" for op in call.ops) or call.function.__name__ == _MODULE_HOOK:
        return False
    received, returned = list((call.received or {}).values()), list((call.returned or {}).values())
    return len(received) == len(returned) and all(map(torch.equal, received, returned))


def _leaves_behind(nodes: list[Any]) -> set[int]:
    """Return the ids of the leaves that autograd reaches from these nodes."""
    pending, seen, leaf_ids = list(nodes), set(), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaf_ids.add(id(node.variable))
        pending += [following for following, _ in node.next_functions]
    return leaf_ids
