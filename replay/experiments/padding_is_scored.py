"""Counts the scored targets that are padding."""

from collections.abc import Iterator

import torch

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.lines import lines_of_targets
from ranktrace._replay.subjects.predictions.padding import declared_masks
from ranktrace._replay.subjects.predictions.prediction import Layout, Prediction
from ranktrace._replay.subjects.predictions.sequences import InputSequence
from ranktrace._replay.verify.experiment import Violation, experiment

_MIN_SCORED_SHARE = 0.5  # of the padding. Less is an edge, such as a real end token that also pads.
_MIN_POSITIONS = 3
_MIN_LENGTH = 4


@experiment(
    "padding-is-scored",
    group="targets",
    subject="backward",
    category="loss",
    severity="warning",
    explained_by=["reads-own-target", "target-shift"],
)
def run(backward: TapedBackward) -> Iterator[Violation]:
    """The loss scores predictions whose target is padding.

    **Why it matters.** Padding is easy to predict, so the loss looks better than it is, by an
    amount that depends on the lengths in each batch. It dilutes the gradient of the real targets,
    and the model learns to put out padding.

    ```python
    loss = F.cross_entropy(logits.mT, targets)  # without ignore_index=PAD
    ```

    **Fix.** Set the padded labels to -100 or pass `ignore_index`, or mask the loss.

    **Not reported.** One end token that has the padding's id. A signal to stop, which stays on
    beyond the end. Padding of real values or of labels alone, unless the program has a mask or
    lengths for it.
    """
    analysis = backward.shared(PredictionAnalysis)
    analysis.require_targets()
    for prediction in analysis.all_predictions:
        for rows in _padded_rows(analysis, prediction):
            scored = rows & prediction.scored
            if int(scored.sum()) < max(_MIN_POSITIONS, _MIN_SCORED_SHARE * int(rows.sum())):
                continue
            assert prediction.targets is not None
            value = prediction.targets[scored][0].item()
            yield Violation(
                message=(
                    f"{int(scored.sum())} of the {int(prediction.scored.sum())} scored targets "
                    f"are padding, with the value {value:g}."
                ),
                remedy="Set the padded labels to -100 or pass `ignore_index`, or mask the loss.",
                lines=lines_of_targets(backward, prediction),
                consequence="The loss is lower than that of the real targets.",
            )
            return


def _padded_rows(analysis: PredictionAnalysis, prediction: Prediction) -> Iterator[torch.Tensor]:
    """Yield masks of rows whose targets are padding, by each sign of that."""
    if prediction.targets is None:
        return
    sequences = [each for each in analysis.sequences if each.input in prediction.inputs]
    aligned = [each for each in sequences if prediction in each.alignments]
    for sequence in aligned:
        yield _rows_of_pad_tokens(prediction, sequence)
    if aligned:
        return
    for sequence in sequences:
        layout = sequence.layout_of(prediction)
        if sequence.padding is not None and layout is not None:
            yield _rows_under(sequence.padding.mask, prediction.targets, layout)
    if prediction.is_real and len(prediction.shape) > 1:
        yield from _rows_of_padded_frames(analysis, prediction)


def _rows_of_pad_tokens(prediction: Prediction, sequence: InputSequence) -> torch.Tensor:
    """The first pad may be a real end token, so the token before a target must be a pad too."""
    padding, alignment = sequence.padding, sequence.alignments[prediction]
    if padding is None:
        return torch.zeros_like(prediction.scored)
    last = sequence.tokens.shape[1] - 1
    rows = padding.mask[alignment.samples, alignment.target_positions.clamp(0, last)]
    rows &= padding.mask[alignment.samples, (alignment.target_positions - 1).clamp(0, last)]
    return rows & ((prediction.targets == padding.token) | ~prediction.scored)


def _rows_of_padded_frames(
    analysis: PredictionAnalysis, prediction: Prediction
) -> Iterator[torch.Tensor]:
    """Real targets may have lengths of their own, as speech that is made from text has."""
    assert prediction.targets is not None
    shape = prediction.shape
    for length in set(shape[1:]):
        masks = declared_masks(analysis.companions.all, torch.Size([shape[0], length]))
        if masks and length >= _MIN_LENGTH:
            for layout in prediction.layouts(shape[0], length)[:1]:
                yield from (_rows_under(mask, prediction.targets, layout) for mask in masks)


def _rows_under(mask: torch.Tensor, targets: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return the rows under a mask, if their targets are one value and the others' vary."""
    rows = mask[layout.samples, layout.steps]
    order = (layout.samples * layout.length + layout.steps).argsort(stable=True)
    real = targets[order][~rows[order]]
    # A signal to stop changes twice for each sample.
    varies = (real[1:] != real[:-1]).sum() > 2 * len(mask)
    return rows & (varies and len(targets[rows].unique()) == 1)
