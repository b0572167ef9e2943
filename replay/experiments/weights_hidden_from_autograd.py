"""Finds weights that get no gradient because they are used inside a Function's forward."""

from collections.abc import Iterator

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.tape import Weight, reads_in
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.gradients.weight_errors import (
    describe_weights,
    gets_no_gradient,
    weights_behind,
)
from ranktrace._replay.subjects.gradients.whole_pass import require_gradients
from ranktrace._replay.verify.experiment import SourceLine, Violation, experiment


@experiment(
    "weights-hidden-from-autograd",
    group="gradient",
    subject="backward",
    category="update",
    severity="error",
    explains=["parameter-without-gradient"],
)
def run(backward: TapedBackward) -> Iterator[Violation]:
    """Weights inside a reentrant checkpoint or a Function shape the loss, and get no gradient.

    **Why it matters.** Autograd sees only the arguments of such a call. A reentrant checkpoint
    whose inputs need no gradient is never run backward. That happens to a model's first layers, and
    to adapters behind a frozen embedding. They keep their initial weights.

    ```python
    hidden = checkpoint(self.encoder, batch, use_reentrant=True)
    ```

    **Fix.** Pass `use_reentrant=False`, or make an input require grad. Give a custom Function its
    weights as arguments.

    **Not reported.** Weights that are frozen, in no optimizer, detached or used under `no_grad`,
    and weights that get a gradient by another way.
    """
    require_gradients(backward)
    backward.check_loss()
    hidden = {call: _hidden_weights(backward, call) for call in backward.function_calls}
    calls = [call for call, weights in hidden.items() if weights]
    if not calls:
        return
    # Once one checkpoint has cut the graph, all that follow it have no input that requires grad.
    first = calls[0]
    weights = list(dict.fromkeys(weight for call in calls for weight in hidden[call]))
    where = f" in {first.module}" if first.module else ""
    if first.runs_given_code and not first.ran_backward:
        place = f"a reentrant checkpoint{where} whose inputs do not require grad"
        remedy = "Pass use_reentrant=False, or make an input of the checkpoint require grad."
    else:
        place = f"{first.function.__name__}{where}, which does not have them as arguments"
        remedy = "Pass the weights to the Function as arguments, and return their gradients."
    use = next(op for op in first.ops if any(read.value.weight in weights for read in op.reads))
    yield Violation(
        message=f"The loss depends on {describe_weights(weights)}, but backward gives them no "
        f"gradient. They are used inside {place}.",
        remedy=remedy,
        lines=[
            SourceLine(first.stack, "autograd does not look inside this call"),
            SourceLine(use.stack if use.stack != first.stack else (), "a weight is used here"),
            SourceLine(backward.stack, "the backward pass"),
        ],
        consequence="These weights are not trained.",
        tensors=[weight.name for weight in weights],
    )


def _hidden_weights(backward: TapedBackward, call: FunctionCall) -> list[Weight]:
    given = {read.value.weight for read in reads_in(call.arguments)}
    used = dict.fromkeys(read.value.weight for op in call.ops for read in op.reads if read.flows)
    starved = [each for each in used if each and gets_no_gradient(backward, each)]
    starved = [weight for weight in starved if weight not in given]
    # A checkpoint that ran backward has given each weight what it was due, even if that is zero.
    if not starved or call.nests_backward or call.writes_state:
        return []
    if not call.ran_backward and any(read.flows for read in reads_in(call.arguments)):
        return []  # the program has detached its result
    needed = weights_behind(output.value for output in reads_in(call.outputs))
    return [weight for weight in starved if weight in needed]
