"""Compares where a language model's targets lie with what their predictions read."""

from collections.abc import Iterator

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.edges import (
    lost_edges,
    shard_with_lost_edge,
    wrapped_edges,
)
from ranktrace._replay.subjects.predictions.lines import lines_of_targets
from ranktrace._replay.subjects.predictions.readings import (
    AlignedTargets,
    TokenReading,
    read_aligned_targets,
)
from ranktrace._replay.verify.experiment import SeverityName, Unexamined, Violation, experiment

_SHIFT_FIRST = "Shift the whole sequence first, and then cut the inputs and the targets alike."
_MAX_POSITIONS_SHOWN = 4


@experiment(
    "target-shift",
    group="targets",
    subject="backward",
    category="loss",
    severity="error",
    explained_by=["reads-own-target", "samples-mix"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """The targets are the input's tokens, but not everywhere the next after those that are read.

    **Why it matters.** A model whose labels are shifted twice learns the token after the next, and
    generates nonsense although its loss falls. Targets that are flattened in another order than
    the predictions teach nothing. A shift within each chunk or shard loses the target at each
    edge, or with `roll` makes it wrong.

    ```python
    model(input_ids=ids[:, :-1], labels=ids[:, 1:])  # the model shifts the labels again
    ```

    **Fix.** Shift once, before the sequence is cut up, and flatten both tensors in one order.

    **Not reported.** Heads that look further ahead beside one that predicts the next token. Real
    values, whose horizon is a choice. An edge that is lost in a shard which was cut before the
    step or in a loader's worker, since no rank then sees that the sequence goes on.
    """
    analysis = backward.shared(PredictionAnalysis)
    analysis.require_targets()
    yield from analysis.unexamined()
    all_aligned = backward.shared(read_aligned_targets)
    if not all_aligned and _has_a_class_for_each_token(analysis):
        yield Unexamined("The targets were not recognised as the input's tokens at any shift.")
    next_token = [each for each in all_aligned if each.is_next_token]
    for aligned in next_token:
        if violation := _at_edges(backward, aligned):
            yield violation
            return
    # Heads for several tokens ahead have different gaps, also if none is for the next one.
    gaps = {reading.gap for each in all_aligned for reading in each.confirmed[:1]}
    if next_token or len(gaps) > 1:
        return
    for aligned in all_aligned:
        violation = _in_another_order(backward, aligned) or _too_far(backward, aligned)
        if violation and aligned.alignment.is_exact:
            yield violation
            return


def _has_a_class_for_each_token(analysis: PredictionAnalysis) -> bool:
    for sequence in analysis.sequences:
        for prediction in analysis.predictions:
            is_pair = sequence.input.is_tokens and sequence.input in prediction.inputs
            if is_pair and not prediction.is_real and sequence.layout_of(prediction):
                return True
    return False


def _in_another_order(backward: TapedBackward, aligned: AlignedTargets) -> Violation | None:
    strays = []
    for reading in aligned.confirmed:
        if len(reading.samples_read) == 1 and reading.samples_read != [reading.sample]:
            strays.append(reading)
    if not strays:
        return None
    reading = strays[0]
    return Violation(
        message=(
            f"A prediction that reads only sample {reading.samples_read[0]} is scored against "
            f"position {reading.target_position} of sample {reading.sample}. The targets are in "
            "another order than the predictions."
        ),
        remedy="Bring both into one layout with `transpose` or `permute` before flattening them.",
        lines=lines_of_targets(backward, aligned.prediction),
        consequence="The model can learn no more than how frequent each token is.",
    )


def _too_far(backward: TapedBackward, aligned: AlignedTargets) -> Violation | None:
    """Where parts of the input are masked, gaps differ from row to row, and both sides are read."""
    reading = aligned.confirmed[0]
    gap = reading.gap
    alike = [each for each in aligned.screened if _shift_of(each) == _shift_of(reading)]
    if gap is None or gap < 2 or len({each.position for each in alike}) < 2:
        return None
    if any(each.gap != gap or each.reads_later for each in alike + aligned.confirmed):
        return None
    others = len(aligned.screened) - len(alike)
    where = f" So it is in {len(alike)} of {len(aligned.screened)} probed rows." if others else ""
    severity: SeverityName | None = "info" if gap > 2 and not others else None
    return Violation(
        message=(
            f"A prediction that reads up to position {reading.target_position - gap} is scored "
            f"against position {reading.target_position}, which is {gap} positions ahead and not "
            f"1.{where}"
        ),
        remedy="Shift the labels once. A transformers model shifts those that it is given itself.",
        lines=lines_of_targets(backward, aligned.prediction),
        consequence="The model learns to skip a token, and does so when it generates.",
        severity=severity,
    )


def _shift_of(reading: TokenReading) -> int:
    return reading.target_position - reading.position


def _at_edges(backward: TapedBackward, aligned: AlignedTargets) -> Violation | None:
    if any(_shift_of(reading) != 1 for reading in aligned.screened):
        return None
    severity: SeverityName = "warning"
    if edges := wrapped_edges(aligned):
        message = (
            f"The targets wrap around: at {_positions(edges.positions)} the target is the token "
            f"from {edges.part_length - 1} positions earlier, and not the next one."
        )
        severity = "error"
    elif edges := lost_edges(aligned):
        message = (
            f"At {_positions(edges.positions)}, where chunks of {edges.part_length} tokens end, "
            "no sample is scored, although the next token is there."
        )
    elif shard := shard_with_lost_edge(aligned):
        last = shard.start + shard.length - 1
        message = (
            f"This rank has positions {shard.start} to {last} of {shard.whole_length}. At position "
            f"{last} no sample is scored, although the sequence goes on in the next shard."
        )
    else:
        return None
    lines = lines_of_targets(backward, aligned.prediction)
    return Violation(message=message, remedy=_SHIFT_FIRST, lines=lines, severity=severity)


def _positions(positions: list[int]) -> str:
    if len(positions) == 1:
        return f"position {positions[0]}"
    shown = ", ".join(map(str, positions[:_MAX_POSITIONS_SHOWN]))
    return f"positions {shown}" + (" and so on" if len(positions) > _MAX_POSITIONS_SHOWN else "")
