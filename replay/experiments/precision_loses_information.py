from collections.abc import Iterator

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.rounding.effect import loss_with_effect
from ranktrace._replay.subjects.rounding.loss import InformationLoss
from ranktrace._replay.subjects.rounding.shadow import run_with_shadow
from ranktrace._replay.verify.experiment import SourceLine, Unexamined, Violation, experiment
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.runtime.process.stacks import Stack

# To measure the effect of one line's errors takes a forward and a backward pass.
_MAX_MEASURED_LINES = 3


@experiment(
    "precision-loses-information",
    group="second-way",
    subject="backward",
    category="precision",
    severity="warning",
    explains=["all-gradients-zero"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """A line computes in a dtype that cannot hold the differences between its values.

    **Why it matters.** bfloat16 has 8 significant bits, so it cannot tell position 256 from 257,
    and float32 holds a Unix time only to 128 seconds. Distinct positions, ids or time steps become
    one, a large offset swallows a signal, a sum stops growing, or a difference is left with nothing
    but rounding. All values stay finite, and the model learns from what is left.

    **Fix.** Keep such values in a wider dtype until they are small: subtract the offset, or take
    the sine, before the cast. Under autocast a matrix product is in 16 bits even if its operands
    were cast to float32, so turn autocast off around it. `model.to(dtype)` rounds buffers too.

    **Not reported.** The rounding of matrix products, convolutions, attention and recurrent layers,
    and any other that leaves a value right to within 10%. An error among the activations that
    hardly changes the gradient, as under a mask. `round`, `floor` and 8-bit floats, which quantise
    on purpose, and casts to an integer that make an index or bins. What was lost before the step
    is seen only in a sequence that has become a staircase of neighbouring floats.
    """
    findings = run_with_shadow(backward)
    losses = list(findings.of_inputs)
    if not losses:
        for wrong in findings.of_activations[:_MAX_MEASURED_LINES]:
            if loss := loss_with_effect(backward, wrong):
                losses.append(loss)
                break  # later values are wrong because this one is
        else:
            if left := len(findings.of_activations[_MAX_MEASURED_LINES:]):
                yield Unexamined(f"The effect of the rounding in {left} more lines is unknown.")
    if findings.failed_ops:
        names = ", ".join(sorted(findings.failed_ops))
        yield Unexamined(f"These ops could not be run in a wider dtype: {names}.")

    reported: set[Stack] = set()
    for loss in losses:
        ops = (loss.lost_at, loss.shows_at, loss.first_rounded_at)
        lines = {op.stack[:1] for op in ops if op}
        if not lines & reported:  # the sine and the cosine of one angle are one finding
            yield _violation(loss)
        reported |= lines


def _violation(loss: InformationLoss) -> Violation:
    dtype = dtype_name(loss.dtype)
    place = f" in the module {loss.lost_at.module}" if loss.lost_at.module else ""
    if loss.is_earlier:
        message = f"A tensor that is read{place} was rounded to {dtype} before the step"
        lines = [SourceLine(loss.lost_at.stack, "it is read here")]
        remedy = (
            "Keep it in a wider dtype, or as integers, where it is made. `model.to(dtype)` and "
            "`.half()` round buffers too, and `torch.tensor` makes float32 of Python's floats."
        )
    else:
        message = f"Information is lost to {dtype}{place}"
        lines = [SourceLine(loss.lost_at.stack, f"{loss.lost_at.name} gives {dtype} here")]
        remedy = "Give the tensor a floating-point dtype, or round it first if that is meant."
        if loss.dtype.is_floating_point:
            remedy = (
                "Compute this in a wider dtype, with autocast turned off if it has a matrix "
                "product, and cast the result. Subtract any large offset before the cast."
            )
    others = ((loss.shows_at, "the loss shows here"), (loss.first_rounded_at, "first rounded here"))
    for op, label in others:
        if op and all(op.stack[:1] != line.stack[:1] for line in lines):
            lines.append(SourceLine(op.stack, label))
    if len(loss.lost_at.stack) > 1:
        lines.append(SourceLine(loss.lost_at.stack[1:], "called from here"))
    return Violation(message=f"{message}: {loss.measured}.", remedy=remedy, lines=lines)
