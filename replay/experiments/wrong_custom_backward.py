"""Finds a hand-written backward that is not the derivative of its forward."""

import inspect
import linecache
import os
from collections.abc import Iterator

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.backward.torch_private import backward_function_of
from ranktrace._replay.subjects.gradients.finite_differences import custom_op_of
from ranktrace._replay.subjects.gradients.function_check import WrongGradient, check_functions
from ranktrace._replay.subjects.gradients.weight_errors import describe_weights, gets_no_gradient
from ranktrace._replay.subjects.gradients.whole_pass import require_gradients
from ranktrace._replay.verify.experiment import SourceLine, Unexamined, Violation, experiment
from ranktrace._tracer.runtime.process.stacks import Stack

_MAX_DECORATOR_LINES = 10


@experiment(
    "wrong-custom-backward",
    group="gradient",
    subject="backward",
    category="update",
    severity="error",
    explains=["parameter-without-gradient", "vanishing-gradients", "exploding-gradients"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """The backward of a custom autograd Function or op is not the derivative of its forward.

    **Why it matters.** Every weight before it moves in another direction than the loss asks for, or
    not at all. The loss still falls at first, so nothing looks wrong.

    ```python
    def backward(ctx, grad):  # of y = x * inverse_rms(x)
        return grad * ctx.inverse_rms  # leaves out what flows through inverse_rms
    ```

    **Fix.** Correct the formula, and test it with `torch.autograd.gradcheck` in float64, on inputs
    of the layout that the model gives it. Ask `ctx.needs_input_grad` which gradients are wanted.

    **Not reported.** A forward that is the identity, rounds, thresholds or is flat, as for gradient
    reversal and surrogates. A backward that passes its gradient straight through, clamps it,
    communicates, or has an argument of its own. It is `info` if the error is under 3% (10% in 16
    bits, 25% for an iterative solver), or if an argument gets no gradient while the weights before
    it get one by another way.
    """
    require_gradients(backward)
    worst: dict[type, Violation] = {}
    for check in backward.shared(check_functions):
        call = check.call
        if check.excuse:
            yield Unexamined(f"{_name_of(call)} {check.excuse}, so its backward was not judged.")
        for wrong in sorted(check.wrong, key=lambda each: -each.error):
            violation = _violation(backward, call, wrong)
            earlier = worst.get(call.function)
            if violation and (earlier is None or (earlier.severity and not violation.severity)):
                worst[call.function] = violation
    yield from worst.values()


def _violation(
    backward: TapedBackward, call: FunctionCall, wrong: WrongGradient
) -> Violation | None:
    weights = [weight for weight in wrong.weights if weight.is_optimized]
    if not weights and wrong.is_missing:  # as for a teacher's output
        return None
    weights = weights or wrong.weights
    where = f" in {call.module}" if call.module else ""
    subject = f"The backward of {_name_of(call)}{where}"
    argument = _argument_name(call, wrong.position)
    may_be_choice = wrong.may_be_approximate
    if wrong.is_missing:
        message = f"{subject} returns no gradient for {argument}, on which its result depends."
        starved = [weight for weight in weights if gets_no_gradient(backward, weight)]
        may_be_choice = not starved
        if starved:
            weights = starved
            message += f" So {describe_weights(weights)} got none."
    else:
        message = (
            f"{subject} returns a gradient for {argument} that is {wrong.error:.0%} away from the "
            f"derivative of its forward. That changes the gradient of {describe_weights(weights)}"
        )
        message += f", by up to {wrong.weight_error:.0%}." if wrong.weight_error else "."
    lines = [
        SourceLine(call.returned_at.get(wrong.position, ()), "this gradient is computed here"),
        SourceLine(_definition_of_backward(call), "the backward"),
        SourceLine(call.stack, "it is called here"),
        SourceLine(backward.stack, "the backward pass"),
    ]
    return Violation(
        message=message,
        remedy=f"Correct the backward of {_name_of(call)}, and test it with gradcheck.",
        lines=lines,
        consequence="These weights do not descend the loss.",
        tensors=[weight.name for weight in weights],
        severity="info" if may_be_choice else None,
    )


def _name_of(call: FunctionCall) -> str:
    op = custom_op_of(call)
    return call.function.__name__ if op is None else f"{op.namespace}::{op.name}"


def _argument_name(call: FunctionCall, position: int) -> str:
    op = custom_op_of(call)
    if op is not None:
        names = [name for name, each in op.arguments.items() if each == call.arguments[position]]
    else:
        parameters = list(inspect.signature(call.function.forward).parameters.values())  # type: ignore[attr-defined]
        takes_context = not any("setup_context" in vars(cls) for cls in _own_classes(call.function))
        own = parameters[int(takes_context) :][position : position + 1]
        names = [each.name for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
    return f"`{names[0]}`" if names else f"argument {position}"


def _own_classes(function: type) -> list[type]:
    return [cls for cls in function.__mro__ if not cls.__module__.startswith("torch.")]


def _definition_of_backward(call: FunctionCall) -> Stack:
    code = getattr(inspect.unwrap(backward_function_of(call.function)), "__code__", None)
    if code is None:
        return ()
    line = code.co_firstlineno  # which is that of the first decorator
    for candidate in range(line, line + _MAX_DECORATOR_LINES):
        if not linecache.getline(code.co_filename, candidate).lstrip().startswith("@"):
            line = candidate
            break
    return ((os.path.abspath(code.co_filename), line, code.co_name),)
