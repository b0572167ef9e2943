"""Finds a backward pass that computes with other tensors than the forward pass did."""

from collections.abc import Iterator

from ranktrace._replay.subjects.backward.tape import Weight
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.gradients.causes import (
    ChangedRecomputation,
    OverwrittenTensor,
    SideEffect,
    changed_branch,
    changed_recomputation,
    function_side_effect,
    overwritten_tensor,
)
from ranktrace._replay.subjects.gradients.weight_errors import describe_weights, tolerances_for
from ranktrace._replay.subjects.gradients.whole_pass import compare_weights, require_gradients
from ranktrace._replay.verify.experiment import (
    CannotRun,
    SourceLine,
    Unexamined,
    Violation,
    experiment,
)

# Where weights could not be compared, a recomputed tensor must be this far off to count alone.
_PLAINLY_DIFFERENT = 0.1
_CONSEQUENCE = "The update follows the gradient of another function than the loss."
# By the kind of a `SideEffect`: what the Function does, and the remedy.
_SIDE_EFFECTS = {
    "argument": (
        "overwrites an argument in its forward, and the program uses that tensor again",
        "Work on a clone, or declare the write with ctx.mark_dirty.",
    ),
    "gradient": (
        "overwrites the gradient that its backward receives, which another branch shares",
        "Leave the incoming gradient as it is, and return a new tensor.",
    ),
    "second derivative": (
        "is differentiated twice, but its backward reads a tensor that is not in the graph",
        "Save only the Function's arguments and outputs, and compute the rest again in backward.",
    ),
}


@experiment(
    "wrong-gradient",
    group="gradient",
    subject="backward",
    category="update",
    severity="error",
    explained_by=["recomputation-draws-anew", "weights-hidden-from-autograd"],
    explains=["parameter-without-gradient"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """The gradient that a weight gets is not the derivative of the loss.

    **Why it matters.** Backward reads tensors that the forward pass has saved, or computes them
    again inside a checkpoint. If they have changed since, the gradient belongs to another function,
    and torch raises no error. The same holds if a custom Function overwrites an argument or its
    incoming gradient, or is differentiated twice through what its forward has saved.

    ```python
    logits = features @ self.bank.T
    self.bank.data[indices] = features.detach()  # before backward has read the bank
    ```

    **Fix.** Write to a saved tensor only after backward, or use a clone. Inside a checkpoint, draw
    only from torch's global generator, and change no state.

    **Not reported.** `detach`, `no_grad`, and writes to `.data` before a tensor is used. Weights
    behind a gradient hook, a collective or a surrogate backward are not compared. Errors under 3%
    (10% in 16 bits) are not reported. It is `info` if an op's result was edited through `.data`, or
    if no cause is found.
    """
    require_gradients(backward)
    comparison = compare_weights(backward)
    alarm = tolerances_for(backward).alarm
    wrong = [weight for weight, error in comparison.errors.items() if error > alarm]
    changed = backward.shared(changed_recomputation)
    if wrong:
        measured = (
            f"The gradient of {describe_weights(wrong)} is up to {comparison.errors[wrong[0]]:.0%} "
            "away from the derivative of the loss."
        )
        yield _with_cause(backward, measured, wrong, changed)
    elif comparison.left_out and changed and _is_plain_fault(changed):
        yield _recomputed(backward, "Backward does not differentiate the loss.", [], changed)
    elif not comparison.errors:
        reasons = " or ".join(comparison.left_out)
        raise CannotRun(f"every weight is behind {reasons}" if reasons else "no weight is trained")
    for reason, weights in comparison.left_out.items():
        yield Unexamined(f"Behind {reason}, {describe_weights(weights)} could not be compared.")


def _is_plain_fault(changed: ChangedRecomputation) -> bool:
    return changed.op.checkpoint.is_torchs and changed.distance > _PLAINLY_DIFFERENT


def _with_cause(
    backward: TapedBackward,
    measured: str,
    wrong: list[Weight],
    changed: ChangedRecomputation | None,
) -> Violation:
    if changed is not None:
        return _recomputed(backward, measured, wrong, changed)
    if overwritten := overwritten_tensor(backward, wrong):
        return _overwritten(backward, measured, wrong, overwritten)
    if effect := function_side_effect(backward, wrong):
        return _side_effect(backward, measured, wrong, effect)
    if changed := changed_branch(backward, wrong):
        return _recomputed(backward, measured, wrong, changed)
    uses = [op for op in backward.ops if any(read.value.weight in wrong for read in op.reads)]
    return Violation(
        message=f"{measured} No cause was found. A hook on an autograd node, or one that "
        "compresses saved tensors, would do this on purpose.",
        remedy="Look at what happens to gradients and saved tensors after this line.",
        lines=[
            SourceLine(uses[-1].stack, "the last use of such a weight"),
            SourceLine(backward.stack, "the backward pass"),
        ],
        tensors=[weight.name for weight in wrong],
        severity="info",
    )


def _recomputed(
    backward: TapedBackward, measured: str, wrong: list[Weight], changed: ChangedRecomputation
) -> Violation:
    op = changed.op
    what = f"`{op.name}` in {op.module}" if op.module else f"`{op.name}`"
    if changed.first is None:
        cause = f"runs {what}, which its first run did not"
    elif changed.second is None:
        cause = f"leaves out {what}"
    elif op.is_random:
        cause = f"draws other random numbers at {what}"
    else:
        cause = f"gives a result at {what} that is {changed.distance:.0%} away from the first"
    lines = [SourceLine(op.stack, "the two runs differ here")]
    if op.checkpoint.stack != op.stack:
        lines.append(SourceLine(op.checkpoint.stack, "the checkpoint"))
    for read in op.taped.reads if op.taped else []:
        if read.value.overwritten_at:
            lines.append(SourceLine(read.value.overwritten_at, "what it reads is changed here"))
    return Violation(
        message=f"{measured} When backward computes a checkpoint again, that {cause}.",
        remedy="Draw and change state outside the checkpoint, and pass the results in.",
        lines=[*lines, SourceLine(backward.stack, "the backward pass")],
        consequence=_CONSEQUENCE,
        tensors=[weight.name for weight in wrong],
        severity=None if changed.is_certain else "info",
    )


def _overwritten(
    backward: TapedBackward, measured: str, wrong: list[Weight], overwritten: OverwrittenTensor
) -> Violation:
    op, value = overwritten.op, overwritten.value
    where = f" in {op.module}" if op.module else ""
    tensor = value.weight.name if value.weight else "a tensor"
    how = "unseen by autograd" if value.overwritten_at else "through NumPy"
    return Violation(
        message=f"{measured} `{op.name}`{where} saves {tensor} for its backward, and that is "
        f"then overwritten {how}.",
        remedy="Write to it only after backward, or give the op a clone.",
        lines=[
            SourceLine(value.overwritten_at or (), "it is overwritten here"),
            SourceLine(op.stack, "it is saved here"),
            SourceLine(backward.stack, "the backward pass"),
        ],
        consequence=_CONSEQUENCE,
        tensors=[weight.name for weight in wrong],
        severity="info" if overwritten.is_edit else None,
    )


def _side_effect(
    backward: TapedBackward, measured: str, wrong: list[Weight], effect: SideEffect
) -> Violation:
    call = effect.call
    where = f" in {call.module}" if call.module else ""
    cause, remedy = _SIDE_EFFECTS[effect.kind]
    return Violation(
        message=f"{measured} {call.function.__name__}{where} {cause}.",
        remedy=remedy,
        lines=[
            SourceLine(effect.stack, "that happens here"),
            SourceLine(call.stack, "it is called here"),
            SourceLine(backward.stack, "the backward pass"),
        ],
        consequence=_CONSEQUENCE,
        tensors=[weight.name for weight in wrong],
    )
