"""Measures whether documents that are packed into one row read each other."""

from collections.abc import Iterator

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.crossing import arises_at
from ranktrace._replay.subjects.predictions.documents import Documents
from ranktrace._replay.subjects.predictions.influence import significant
from ranktrace._replay.subjects.predictions.lines import lines_of_op
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.sequences import InputSequence
from ranktrace._replay.verify.experiment import Unexamined, Violation, experiment


@experiment(
    "documents-mix",
    group="dependence",
    subject="backward",
    category="data",
    severity="warning",
    explained_by=["reads-own-target", "samples-mix"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """Documents are packed into one row with positions that restart, yet they read each other.

    **Why it matters.** Positions that restart say that each document is to stand alone. If
    attention, a convolution or a recurrent state still crosses the boundaries, the loss is not
    that of separate documents, and several tokens in view have the same position. In transformers,
    an `attention_mask` of all ones switches the mask between documents off.

    **Fix.** Mask attention between documents, and reset convolutions and states at each start.

    **Not reported.** A stream whose positions run on across documents. Positions that restart at
    one fixed length are `info`, since those of an image's columns do too.
    """
    analysis = backward.shared(PredictionAnalysis)
    yield from analysis.unexamined()
    for prediction in analysis.predictions:
        for sequence in analysis.sequences:
            if sequence.documents is not None and sequence.input in prediction.inputs:
                violation = _examine(backward, prediction, sequence, sequence.documents)
                if violation is not None:
                    yield violation
                    return


def _examine(
    backward: TapedBackward, prediction: Prediction, sequence: InputSequence, documents: Documents
) -> Violation | None:
    """Probe every other document in one pass, and look at those in between."""
    analysis = backward.shared(PredictionAnalysis)
    layout = sequence.layout_of(prediction)
    if layout is None:
        return None
    numbers = documents.numbers[layout.samples, layout.steps]
    # A model that shifts its inputs itself has the previous document's end at each first position.
    rows = analysis.rows_at_real_positions(prediction)
    rows = rows & (documents.positions[layout.samples, layout.steps] > 0) & (numbers >= 0)
    for parity in (1, 0):
        probed = rows & (numbers % 2 == parity)
        forbidden = (documents.numbers % 2 != parity) & (documents.numbers >= 0)
        if not probed.any():
            continue
        influence = sequence.by_position(analysis.influences(prediction, probed)[sequence.input])
        crossed = significant(influence) & forbidden
        if not crossed.any():
            continue
        sample, position = divmod(
            int((influence * crossed).nan_to_num(0).argmax()), crossed.shape[1]
        )
        own_rows = probed & (layout.samples == sample)
        crossing = analysis.find_crossing(prediction, own_rows, sample, forbidden)
        starts = (documents.numbers[sample].diff() > 0).nonzero().flatten() + 1
        return Violation(
            message=(
                f"In row {sample} the positions restart at {_some_of(starts.tolist())}, yet the "
                f"token at {position} is read by predictions for another document, as are "
                f"{int(crossed.sum())} of {int(forbidden.sum())} probed tokens."
                f"{arises_at(crossing)}"
            ),
            remedy=(
                "Keep each document to itself. Give a transformers model `position_ids` and no "
                "`attention_mask`, or a mask that is block-diagonal."
            ),
            lines=lines_of_op(backward, prediction, crossing, "documents are mixed here"),
            severity="info" if documents.have_one_length else None,
        )
    return None


def _some_of(starts: list[int]) -> str:
    return ", ".join(map(str, starts[:3])) + (" and so on" if starts[3:] else "")
