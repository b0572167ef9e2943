"""Measures whether the predictions for real positions depend on padding."""

import math
from collections.abc import Iterator

import torch

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.crossing import Crossing, arises_at
from ranktrace._replay.subjects.predictions.influence import significant
from ranktrace._replay.subjects.predictions.lineage import descendants, is_convolution
from ranktrace._replay.subjects.predictions.lines import lines_of_op
from ranktrace._replay.subjects.predictions.padding import Padding
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.sequences import InputSequence
from ranktrace._replay.verify.experiment import Unexamined, Violation, experiment

# Without a mask, padding that is read like any token may be a choice. It is a fault once a pad has
# this many times the influence of a real token, as when an RNN's state is taken after the padding.
_DOMINANT_RATIO = 2.0
_SCALING_OPS = ("mul", "div", "_to_copy", "clone")


@experiment(
    "padding-is-read",
    group="dependence",
    subject="backward",
    category="loss",
    severity="warning",
    explained_by=["input-ignored", "reads-own-target", "samples-mix", "padding-is-scored"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """The predictions for a sample depend on its padding.

    **Why it matters.** The model's answer then changes with the length of the longest sample in
    the batch, and differs when a sample comes alone. The usual causes are a mask that is not passed
    on or has the wrong sense, a mean over all positions, and an RNN that runs over the padding.

    ```python
    pooled = encoder(x, src_key_padding_mask=is_padding).mean(1)
    ```

    **Fix.** Mask the padding in attention and in pooling, and pack the sequences for an RNN.

    **Not reported.** Vectors of zeros that are only summed. These are `info`: padding for which
    the program has neither a mask nor lengths, unless it outweighs the real tokens, and padding
    that only a convolution or a window of frames reads.
    """
    analysis = backward.shared(PredictionAnalysis)
    yield from analysis.unexamined()
    found = []
    with_targets = [each for each in analysis.predictions if each.targets is not None]
    for prediction in with_targets or analysis.predictions:
        for sequence in analysis.sequences:
            if sequence.padding is not None and sequence.input in prediction.inputs:
                violation = _examine(backward, prediction, sequence, sequence.padding)
                if violation is not None and violation.severity != "info":
                    yield violation
                    return
                found.append(violation)
    yield from [each for each in found if each is not None][:1]


def _examine(
    backward: TapedBackward, prediction: Prediction, sequence: InputSequence, padding: Padding
) -> Violation | None:
    analysis = backward.shared(PredictionAnalysis)
    rows = analysis.rows_at_real_positions(prediction)
    influence = sequence.by_position(analysis.influences(prediction, rows)[sequence.input])
    influence = influence.nan_to_num(0)
    read = significant(influence) & padding.mask
    if not read.any():
        return None
    crossing = analysis.find_crossing_into_padding(prediction, sequence, int(read.sum(1).argmax()))
    if crossing is not None and _adds_zeros(backward, sequence, padding, crossing):
        return None
    real = ~padding.mask & padding.mask.any(1, keepdim=True)
    ratio = float(influence[padding.mask].mean() / influence[real].mean())
    strength = "and on no real one"
    if math.isfinite(ratio):
        strength = f"on average {ratio:.2g} times as much as on a real one"
    message = (
        f"The scored predictions depend on {int(read.sum())} of the {int(padding.mask.sum())} "
        f"positions of padding, {strength}.{arises_at(crossing)}"
    )
    is_fault = padding.is_declared or ratio > _DOMINANT_RATIO
    if not is_fault:
        message += " The program has no mask for this padding, so that may be meant."
    elif _is_edge_of_frames(sequence, influence, padding) or (
        crossing is not None and _is_within_a_kernel(backward, crossing, read, padding)
    ):
        message += " Convolutions and windows commonly read the padding next to a sequence's end."
        is_fault = False
    return Violation(
        message=message,
        remedy="Mask the padding in attention and in pooling, and pack the sequences for an RNN.",
        lines=lines_of_op(backward, prediction, crossing, "padding is read here"),
        consequence="A sample's result depends on how far it is padded." if is_fault else "",
        severity=None if is_fault else "info",
    )


def _adds_zeros(
    backward: TapedBackward, sequence: InputSequence, padding: Padding, crossing: Crossing
) -> bool:
    """Zeros have a derivative, but their number does not change a sum."""
    if crossing.op.name != "sum" or len(sequence.input.reads) > 1:
        return False
    analysis = backward.shared(PredictionAnalysis)
    scaling = []
    for op in backward.ops:
        if op.name in _SCALING_OPS and sum(map(analysis.lineage.is_activation, op.reads)) <= 1:
            scaling.append(op)
    if crossing.operand.value not in descendants(scaling, [sequence.input.reads[0].value]):
        return False
    sizes = sequence.input.influence_from([analysis.probe.tensor(sequence.input.reads[0])])
    return not sequence.by_position(sizes)[padding.mask].any()


def _is_edge_of_frames(sequence: InputSequence, influence: torch.Tensor, padding: Padding) -> bool:
    """Return whether the far end of the longest padding is unread, as when frames are stacked."""
    sample = padding.mask.sum(1).argmax()
    ends = torch.tensor([0, -1])
    is_read = (influence[sample, ends] > 0) & padding.mask[sample, ends]
    return not sequence.input.is_tokens and not is_read.any()


def _is_within_a_kernel(
    backward: TapedBackward, crossing: Crossing, read: torch.Tensor, padding: Padding
) -> bool:
    """Return whether no more of the padding is read than the model's convolutions can reach."""
    if not is_convolution(crossing.op) and "pad" not in crossing.op.name:
        return False
    reach, stride = 0, 1
    for op in backward.ops:
        if is_convolution(op):
            kernel = max(op.arguments["weight"].shape[2:])
            reach += (kernel - 1) * max(op.arguments["dilation"]) * stride
            stride *= max(op.arguments["stride"])
        elif "pool" in op.name and "kernel_size" in op.arguments:
            stride *= max(op.arguments["kernel_size"])
    return int((read & padding.mask).sum(1).max()) <= reach + stride - 1
