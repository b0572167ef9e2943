"""Measures whether the prediction for one sample depends on other samples of the batch."""

from collections.abc import Iterator

import torch

from ranktrace._replay.subjects.backward.tape import TapeOp, ops_leading_to
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.alignment import bits_in
from ranktrace._replay.subjects.predictions.analysis import (
    PredictionAnalysis,
    any_of,
    has_rows_for,
    indices_reached,
    last_of,
    only,
)
from ranktrace._replay.subjects.predictions.crossing import Crossing
from ranktrace._replay.subjects.predictions.influence import significant
from ranktrace._replay.subjects.predictions.inputs import ModelInput
from ranktrace._replay.subjects.predictions.lineage import (
    MATRIX_PRODUCTS,
    is_attention,
    is_convolution,
)
from ranktrace._replay.subjects.predictions.lines import lines_of_op
from ranktrace._replay.subjects.predictions.mixing import SampleWatcher, is_normalising
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.sequences import hashes_of
from ranktrace._replay.verify.experiment import Unexamined, Violation, experiment

_MIXES_HERE = "samples are mixed here"
_MIN_LABEL_BITS = 6.0  # labels with less may be in the batch's order by chance after sorting


@experiment(
    "samples-mix", group="dependence", subject="backward", category="loss", severity="error"
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """The prediction for one sample depends on other samples of its batch.

    **Why it matters.** A layer then works along the batch where it should work along positions or
    features. Shapes still fit and the loss still falls, but what the model says of a sample depends
    on its neighbours. The usual causes are a missing `batch_first=True`, `view` in place of
    `transpose`, a softmax or a norm over axis 0, and samples that stay sorted by length.

    ```python
    layer = nn.TransformerEncoderLayer(64, 4)  # takes (positions, samples, features)
    ```

    **Fix.** Give the layer the axes in the order that it expects, or name the right axis.

    **Not reported.** BatchNorm, losses that compare samples, mixup, graphs and experts. Means and
    variances over the batch that are written by hand are `info`, and so is attention between the
    rows of a matrix that no loader has batched, which may be one set. So is attention between whole
    samples in a model that also attends within each, as SAINT does. An axis with one entry for each
    class may be a few-shot episode's, and is `info` at most unless a loader has batched it.
    """
    analysis = backward.shared(PredictionAnalysis)
    yield from analysis.unexamined()
    found = []
    for prediction in analysis.predictions:
        for given in prediction.inputs:
            if _is_batch_of(prediction, given, analysis):
                found += _examine(backward, prediction, given)
                if found and found[-1].severity != "info":
                    yield found[-1]
                    return
    yield from found[:1]


def _is_batch_of(prediction: Prediction, given: ModelInput, analysis: PredictionAnalysis) -> bool:
    """Beside the samples a model may be given what they all share, such as a support set."""
    sizes = {each: each.values.shape[analysis.batch_axes[each].axis] for each in prediction.inputs}
    samples = sizes[given]
    if samples == 1 or not has_rows_for(prediction, samples):
        return False
    is_alike = set(sizes.values()) <= {samples, 1}
    return analysis.batch_axes[given].is_certain or is_alike or samples in prediction.shape[:1]


def _examine(backward: TapedBackward, prediction: Prediction, given: ModelInput) -> list[Violation]:
    """A causal layer along the batch lets the last sample read all, and the first one none."""
    analysis = backward.shared(PredictionAnalysis)
    axis = analysis.batch_axes[given].axis
    rows = backward.shared(_rows_to_probe)[prediction]
    reached = {}
    for row in rows:
        influence = analysis.influences(prediction, only(row, prediction.scored))[given]
        reached[row] = indices_reached(significant(influence), axis)
    row = max(rows, key=lambda each: len(reached[each]))
    if len(reached[row]) > 1:
        violation = _mixed(backward, prediction, given, row)
    else:
        violation = _out_of_order(backward, prediction, given, reached)
    return [violation] if violation else []


def _rows_to_probe(backward: TapedBackward) -> dict[Prediction, list[int]]:
    """All inputs share the passes for these."""
    rows = {}
    for prediction in backward.shared(PredictionAnalysis).predictions:
        last = any_of(last_of(prediction.scored))
        rows[prediction] = [last, any_of(prediction.scored)]
    return rows


def _mixed(
    backward: TapedBackward, prediction: Prediction, given: ModelInput, row: int
) -> Violation | None:
    analysis = backward.shared(PredictionAnalysis)
    axis, is_certain = analysis.batch_axes[given]
    samples = given.values.shape[axis]
    watcher = SampleWatcher(samples, analysis.lineage, backward.readers)
    influence = analysis.influences(prediction, only(row, prediction.scored), watcher)[given]
    count = len(indices_reached(significant(influence), axis))
    crossing = watcher.crossing
    if count <= 1 or crossing is None:
        return _possible_choice(backward, prediction, watcher) if is_certain else None
    is_plain_mistake = is_normalising(crossing.op) or crossing.view is not None
    if count == 2 < samples and not is_plain_mistake and not is_attention(crossing.op):
        return None  # pairs are blended or compared
    if not is_certain:
        is_most = 2 * len(indices_reached(influence > 0, axis)) > samples
        if given.values.dim() < (2 if given.is_tokens else 3):
            is_certain = is_normalising(crossing.op)
        elif _has_classes(prediction, samples):
            is_certain = False
        else:
            is_certain = is_plain_mistake or (
                is_most and not _fixes_the_size(analysis, crossing.op)
            )
    message = (
        f"One prediction depends on {count} of the {samples} samples along axis {axis} of the "
        f"input of shape {list(given.values.shape)}. That arises at {crossing.place}."
    )
    if not is_certain:
        message += " It is right if they are the parts of one sample, such as the points of a set."
    return Violation(
        message=message,
        remedy=_remedy(crossing),
        lines=lines_of_op(backward, prediction, crossing, _MIXES_HERE),
        consequence="What the model says of a sample depends on its batch." if is_certain else "",
        severity=None if is_certain else "info",
    )


def _possible_choice(
    backward: TapedBackward, prediction: Prediction, watcher: SampleWatcher
) -> Violation | None:
    """Describe mixing that some models have on purpose."""
    if crossing := watcher.attention:
        message = (
            f"Whole samples read each other at {crossing.place}, and other attention keeps to one "
            "sample. That is right for a model that is meant to attend between samples."
        )
        remedy = _remedy(crossing)
    elif crossing := watcher.statistic:
        message = (
            f"Predictions depend on other samples through {crossing.place}, which is taken over "
            "the batch. That is right for a batch norm that is written by hand."
        )
        remedy = "If each sample is to be normalised alone, leave the batch's axis out of `dim`."
    else:
        return None
    lines = lines_of_op(backward, prediction, crossing, _MIXES_HERE)
    return Violation(message=message, remedy=remedy, lines=lines, severity="info")


def _has_classes(prediction: Prediction, count: int) -> bool:
    """A few-shot episode has an axis of classes, and each query is scored against all of them."""
    head = prediction.heads[0]
    return head.class_axis is not None and head.read.shape[head.class_axis] == count


def _fixes_the_size(analysis: PredictionAnalysis, op: TapeOp) -> bool:
    """An axis that weights span holds channels or nodes, since a batch may have any size."""
    return is_convolution(op) or (op.name in MATRIX_PRODUCTS and op in analysis.lineage.layers)


def _remedy(crossing: Crossing) -> str:
    if crossing.view is not None:
        return "Exchange axes with `transpose` or `permute`. `view` and `reshape` do not move data."
    if is_normalising(crossing.op) or crossing.op.name in ("mean", "sum"):
        return "Give it the axis of the positions or the features as `dim`, and not the batch's."
    return "Give the layer its axes in the order that it expects, as with `batch_first=True`."


def _out_of_order(
    backward: TapedBackward,
    prediction: Prediction,
    given: ModelInput,
    reached: dict[int, list[int]],
) -> Violation | None:
    """Find predictions that are for other samples than their labels, which are in batch order."""
    analysis = backward.shared(PredictionAnalysis)
    labels, values = prediction.targets, given.values.movedim(analysis.batch_axes[given].axis, 0)
    if labels is None or len(labels) != len(values) or len(analysis.all_predictions) > 1:
        return None
    tensors = [tensor.cpu() for batch in backward.batches for tensor in batch.tensors.values()]
    if bits_in(labels) < _MIN_LABEL_BITS or not any(_are_equal(each, labels) for each in tensors):
        return None
    fetched = next((each for each in tensors if _has_same_rows(each, values)), None)
    for row, samples in reached.items():
        if fetched is None or len(samples) != 1 or torch.equal(values[samples[0]], fetched[row]):
            continue
        sample = int((fetched == values[samples[0]]).flatten(1).all(1).nonzero()[0])
        return Violation(
            message=(
                f"The prediction that is scored against the label of sample {row} reads only "
                f"sample {sample}. The samples were reordered, and their labels were not."
            ),
            remedy="Restore the samples' order after sorting them, or sort the labels too.",
            lines=lines_of_op(backward, prediction, _reordering_op(backward, given), _MIXES_HERE),
            consequence="The model is trained on the labels of other samples.",
        )
    return None


def _are_equal(tensor: torch.Tensor, labels: torch.Tensor) -> bool:
    return tensor.numel() == len(labels) and torch.equal(tensor.flatten().to(labels.dtype), labels)


def _has_same_rows(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    if tensor.shape != values.shape or tensor.dtype != values.dtype or tensor.dim() < 2:
        return False
    return torch.equal(
        hashes_of(tensor.flatten(1)).sort().values, hashes_of(values.flatten(1)).sort().values
    )


def _reordering_op(backward: TapedBackward, given: ModelInput) -> Crossing | None:
    """Return the first op that selects all the samples of an input, or of what follows from it."""
    samples = given.values.shape[backward.shared(PredictionAnalysis).batch_axes[given].axis]
    for op in ops_leading_to([backward.loss.value], through_stored=True):
        if op.name not in ("index", "index_select") or op.reads[-1].shape != (samples,):
            continue
        if len(op.reads[0].shape) > 1 and not op.reads[0].value.weight:
            return Crossing(op, op.reads[0])
    return None
