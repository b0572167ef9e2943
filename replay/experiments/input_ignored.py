"""Measures whether the real parts of each input have any influence on the loss."""

from collections.abc import Iterator

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, ops_leading_to
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.crossing import MASKING_OPS, Crossing, arises_at
from ranktrace._replay.subjects.predictions.dropped import dropped_encoding
from ranktrace._replay.subjects.predictions.influence import Influences
from ranktrace._replay.subjects.predictions.inputs import ModelInput
from ranktrace._replay.subjects.predictions.lineage import (
    SOFTMAXES,
    Lineage,
    descendants,
    is_attention,
)
from ranktrace._replay.subjects.predictions.lines import lines_of_op
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.sequences import InputSequence
from ranktrace._replay.verify.experiment import Unexamined, Violation, experiment

_MIN_LENGTH = 4  # of a sequence, of which to read only the first position is no choice
_CONSEQUENCE = "The model cannot learn anything from what it does not read."


@experiment(
    "input-ignored",
    group="dependence",
    subject="backward",
    category="loss",
    severity="error",
    explained_by=["samples-mix"],
    explains=["layer-gradients-zero"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """The model encodes an input, or the real tokens of one, which then has no influence.

    **Why it matters.** The loss still falls, to what can be guessed without the input. The usual
    causes are a mask with the wrong sense, a result that is computed and dropped, a softmax over an
    axis of size one, and taking the first position of a causal model for the whole sequence.

    ```python
    F.scaled_dot_product_attention(q, k, v, attn_mask=is_padding)  # True means "attend"
    ```

    **Fix.** Follow the input from the line that is shown to where it should join the prediction.

    **Not reported.** An input that is multiplied by zero for whole samples, as for guidance, that
    meets a layer whose weights are still zero, or that decides a discrete choice. An argument that
    the model never computes with. Weights that only a dropped input uses are left to
    `parameter-without-gradient`, which sees whether other steps use them.
    """
    analysis = backward.shared(PredictionAnalysis)
    yield from analysis.unexamined()
    influences: Influences = {}
    for prediction in analysis.predictions:
        found = analysis.influences(prediction, analysis.rows_at_real_positions(prediction))
        for given in prediction.inputs:
            influences[given] = influences.get(given, 0) + found[given]
    sequences = {each.input: each for each in analysis.sequences}
    for given, influence in influences.items():
        prediction = next(each for each in analysis.predictions if given in each.inputs)
        if not influence.any():
            violation = _without_influence(backward, prediction, given)
        elif given in sequences:
            violation = _partly_read(backward, prediction, sequences[given], influence)
        else:
            continue
        if violation is not None and not _decides_a_choice(backward, given):
            yield violation
            return
    for call in backward.module_calls:
        for name, read in call.inputs.items():
            if op := dropped_encoding(backward, call, read):
                yield Violation(
                    message=(
                        f"The model's argument `{name}`, of shape {list(read.shape)}, has no "
                        f"influence on its outputs. It goes into {Crossing(op, read).place}, whose "
                        "result is dropped."
                    ),
                    remedy="Use the result where it was meant to join the other inputs.",
                    lines=lines_of_op(
                        backward, analysis.predictions[0], Crossing(op, read), "it is encoded here"
                    ),
                    consequence=_CONSEQUENCE,
                )
                return


def _decides_a_choice(backward: TapedBackward, given: ModelInput) -> bool:
    """The influence of an index or a comparison has no derivative."""
    ops = ops_leading_to([backward.loss.value], through_stored=True)
    derived = descendants(backward.ops, [read.value for read in given.reads])
    for op in ops:
        is_discrete = not any(value.dtype.is_floating_point for value in op.results)
        lineage = backward.shared(PredictionAnalysis).lineage
        if is_discrete and any(r.value in derived and lineage.is_activation(r) for r in op.reads):
            return True
    return False


class _EndWatcher:
    """A `GradientWatcher` that finds ops which get a gradient and send none towards an input."""

    def __init__(self, backward: TapedBackward, given: ModelInput) -> None:
        self.ends: list[Crossing] = []
        self._derived = descendants(backward.ops, [read.value for read in given.reads])
        self._reached: set[TapeOp] = set()

    def at_output(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> None:
        if gradient.any():
            self._reached.add(op)

    def at_operand(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> None:
        if op in self._reached and read.value in self._derived and not gradient.any():
            self.ends.append(Crossing(op, read))


def _without_influence(
    backward: TapedBackward, prediction: Prediction, given: ModelInput
) -> Violation | None:
    analysis = backward.shared(PredictionAnalysis)
    watcher = _EndWatcher(backward, given)
    if analysis.probe.influences_on_loss(watcher)[given].any() or not watcher.ends:
        return None
    if not all(_is_mistaken_end(end, analysis.lineage) for end in watcher.ends):
        return None
    end = watcher.ends[0]
    return Violation(
        message=(
            f"The input of shape {list(given.values.shape)} has no influence on the loss: its "
            f"derivative is zero throughout. It ends at {end.place}."
        ),
        remedy="Check the sense of the mask there, and that a softmax or norm has the right axis.",
        lines=lines_of_op(backward, prediction, end, "the input's influence ends here"),
        consequence=_CONSEQUENCE,
    )


def _is_mistaken_end(end: Crossing, lineage: Lineage) -> bool:
    """A gate has one number for each sample, or is learned. A mask has one for each position."""
    op = end.op
    if op.name in SOFTMAXES or is_attention(op):
        return True
    if op.name == "native_layer_norm":
        return list(op.arguments["normalized_shape"]) == [1]
    if op.name not in MASKING_OPS or lineage.is_in_loss(op):
        return False
    for read in op.reads:
        axes = sum(
            size > 1 and stride > 0 for size, stride in zip(read.shape, read.strides, strict=True)
        )
        if read is not end.operand and read.value not in lineage.from_weights and axes > 1:
            return True
    return False


def _partly_read(
    backward: TapedBackward,
    prediction: Prediction,
    sequence: InputSequence,
    influence: torch.Tensor,
) -> Violation | None:
    analysis = backward.shared(PredictionAnalysis)
    read = sequence.by_position(influence) != 0
    padding = sequence.padding
    if padding is not None:
        real = ~padding.runs & padding.mask.any(1, keepdim=True)
        if read[padding.mask].any() and not read[real].any():
            sample = int((read & padding.mask).sum(1).argmax())
            crossing = analysis.find_crossing_into_padding(prediction, sequence, sample)
            return Violation(
                message=(
                    f"In the {int(real.any(1).sum())} samples that are padded, the predictions "
                    f"depend on the padding and on none of the real positions.{arises_at(crossing)}"
                ),
                remedy=(
                    "Invert the mask. True means attend for `scaled_dot_product_attention`, and "
                    "ignore for `nn.MultiheadAttention`."
                ),
                lines=lines_of_op(
                    backward,
                    prediction,
                    crossing,
                    "only padding is read here",
                ),
                consequence=_CONSEQUENCE,
            )
    length = read.shape[1]
    if length < _MIN_LENGTH or read[:, 1:].any() or sequence.layout_of(prediction) is not None:
        return None
    crossing = _takes_one_position(backward, sequence)
    if crossing is None:
        return None
    return Violation(
        message=(
            f"Of the {length} positions that the model encodes, only position 0 has any influence "
            "on the loss."
        ),
        remedy="Take the last real position of a causal or recurrent model, or pool over all.",
        lines=lines_of_op(backward, prediction, crossing, "one position is taken here"),
        consequence=_CONSEQUENCE,
    )


def _takes_one_position(backward: TapedBackward, sequence: InputSequence) -> Crossing | None:
    """Return the last op that reads one position of what weights have made of them all."""
    lineage = backward.shared(PredictionAnalysis).lineage
    length = sequence.tokens.shape[1]
    derived = descendants(backward.ops, [read.value for read in sequence.input.reads])
    for op in reversed(backward.ops):
        for read in op.reads:
            is_one_position = read.numel * length == read.value.length
            if is_one_position and read.value in derived and lineage.is_activation(read):
                selections = [view for view in read.views if view.name in ("select", "slice")]
                return Crossing(op, read, selections[-1] if selections else None)
    return None
