"""Measures whether a prediction depends on the input that is its own target."""

from collections.abc import Iterator

import torch

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis, only
from ranktrace._replay.subjects.predictions.crossing import arises_at
from ranktrace._replay.subjects.predictions.leaks import (
    MIN_UNSCORED_SHARE,
    LeakKind,
    ValueLeak,
    find_leaks,
    gets_noise,
)
from ranktrace._replay.subjects.predictions.lines import lines_of_op, lines_of_targets
from ranktrace._replay.subjects.predictions.readings import (
    AlignedTargets,
    TokenReading,
    read_aligned_targets,
)
from ranktrace._replay.verify.experiment import SeverityName, Unexamined, Violation, experiment

_CONSEQUENCE = "The loss falls because the model copies, and says nothing of what it can predict."
_MAKE_CAUSAL = "Make the layer causal: give attention a causal mask, and pad only on the left."
_SHIFT = "Shift the targets by one position against the inputs, exactly once."
_MASK = "Hide the scored parts from the model, and score only the hidden ones."
_READS_LATER = "later positions are read here"

# For each kind of leak: what is said of it after the measurement, and the remedy.
_VALUE_LEAKS = {
    LeakKind.LATER_STEP: ("The targets are later steps of the input.", _MAKE_CAUSAL),
    LeakKind.OVERLAP: (
        "The first targets are the last steps of the input.",
        "Begin the targets after the input's last step.",
    ),
    LeakKind.LABEL: ("The label is among the features.", "Take the label out of the inputs."),
    LeakKind.NOT_MASKED: ("Only a part of the input is scored, and no mask hides it.", _MASK),
    LeakKind.NOT_SHIFTED: ("The model is causal, but its targets are not shifted.", _SHIFT),
}


@experiment(
    "reads-own-target",
    group="dependence",
    subject="backward",
    category="loss",
    severity="error",
    explained_by=["samples-mix"],
)
def run(backward: TapedBackward) -> Iterator[Violation | Unexamined]:
    """A prediction depends on the input that is its own target, be it a token or a real value.

    **Why it matters.** The model learns to copy. Its loss looks excellent, in validation too, and
    it fails once the target is really unknown. The usual causes are a missing causal mask, a
    convolution that is padded on both sides, a bidirectional RNN, targets or decoder inputs that
    are not shifted, a mask that hides nothing, and a label among the features.

    ```python
    y = F.scaled_dot_product_attention(q, k, v)  # without is_causal=True
    ```

    **Fix.** Mask what comes later, shift the targets once, or take the target out of the inputs.

    **Not reported.** Autoencoders and denoisers, which score all of their input. An encoder that
    sees what a causal decoder is to repeat. A leak through BatchNorm's statistics or through a
    discrete choice. Targets that equal no input: only a table's label is recognised when scaled.
    """
    analysis = backward.shared(PredictionAnalysis)
    analysis.require_targets()
    yield from analysis.unexamined()
    all_aligned = backward.shared(read_aligned_targets)
    violations = []
    for aligned in all_aligned:
        readings = [reading for reading in aligned.confirmed if reading.gap == 0]
        if (
            readings
            and aligned.alignment.is_exact
            and not _has_causal_decoder(aligned, all_aligned)
        ):
            violations.append(_token_violation(backward, aligned, readings))
    violations += [_value_violation(backward, leak) for leak in find_leaks(backward)]
    found = [each for each in violations if each is not None]
    if found:
        yield min(found, key=lambda each: each.severity == "info")


def _has_causal_decoder(aligned: AlignedTargets, all_aligned: list[AlignedTargets]) -> bool:
    """In a copy task or in denoising, the targets are the encoder's input too."""
    others = [each for each in all_aligned if each.prediction is aligned.prediction]
    return any(each.is_next_token for each in others)


def _token_violation(
    backward: TapedBackward, aligned: AlignedTargets, readings: list[TokenReading]
) -> Violation | None:
    reading = max(readings, key=lambda each: each.reads_later)
    shift = reading.target_position - reading.position
    if shift > 0:
        return _reads_ahead(backward, aligned, reading)
    measured = (
        f"The prediction at position {reading.position} reads position "
        f"{reading.target_position}, its own target."
    )
    severity: SeverityName | None = None
    if shift == -1:
        cause, remedy = "The targets are shifted in the wrong direction.", _SHIFT
    elif shift < 0:  # a task of recall
        return None
    elif reading.reads_earlier and not reading.reads_later:
        cause, remedy = "The model is causal, but its targets are not shifted.", _SHIFT
    elif _scores_only_a_part(aligned):
        cause, remedy = "Only some tokens are scored, and no mask hides them.", _MASK
    else:
        cause = "That is right for an autoencoder. A language model's targets must be shifted."
        remedy, severity = _SHIFT, "info"
    return Violation(
        message=f"{measured} {cause}",
        remedy=remedy,
        lines=lines_of_targets(backward, aligned.prediction),
        consequence="" if severity else _CONSEQUENCE,
        severity=severity,
    )


def _scores_only_a_part(aligned: AlignedTargets) -> bool:
    tokens, padding = aligned.sequence.tokens, aligned.sequence.padding
    unscored = ~aligned.alignment.mask_of_targets(aligned.prediction.scored, tokens.shape)
    if padding is not None:
        unscored &= ~padding.runs
    # Special tokens, and padding that was not recognised, are few different ones.
    is_varied = len(tokens[unscored].unique()) > 4
    return is_varied and bool(unscored.sum() >= MIN_UNSCORED_SHARE * tokens.numel())


def _reads_ahead(
    backward: TapedBackward, aligned: AlignedTargets, reading: TokenReading
) -> Violation | None:
    analysis = backward.shared(PredictionAnalysis)
    prediction, sequence = aligned.prediction, aligned.sequence
    if _is_encoded_and_decoded(backward, aligned):
        return None
    later = torch.arange(sequence.tokens.shape[1]) >= reading.target_position
    row = only(reading.row, prediction.scored)
    crossing = analysis.find_crossing(
        prediction, row, reading.sample, later.expand_as(sequence.tokens)
    )
    count = sum(each.gap == 0 for each in aligned.screened)
    return Violation(
        message=(
            f"The prediction at position {reading.position} reads position "
            f"{reading.target_position}, its own target, as do {count} of the "
            f"{len(aligned.screened)} that were probed.{arises_at(crossing)}"
        ),
        remedy=_MAKE_CAUSAL,
        lines=lines_of_op(backward, prediction, crossing, _READS_LATER),
        consequence=_CONSEQUENCE,
    )


def _is_encoded_and_decoded(backward: TapedBackward, aligned: AlignedTargets) -> bool:
    """A sentence autoencoder may embed once, for its encoder and, less one token, its decoder."""
    given = aligned.sequence.input
    lineage = backward.shared(PredictionAnalysis).lineage
    embedded = given.reads[0]
    sizes: set[int] = set()
    for op in backward.readers.get(embedded.value, ()):
        sizes.update(read.numel for read in op.reads if read.value is embedded.value)
    length = aligned.sequence.tokens.shape[1]
    is_read_twice = {embedded.numel, embedded.numel // length * (length - 1)} <= sizes
    return is_read_twice or gets_noise(backward, lineage, given)


def _value_violation(backward: TapedBackward, leak: ValueLeak) -> Violation:
    copies = leak.copies
    cause, remedy = _VALUE_LEAKS[leak.kind]
    is_certain = copies.is_certain
    if len(leak.element) == 1 and leak.kind is LeakKind.LABEL:
        element = f"feature {leak.element[0]}"
    else:
        element = f"element {list(leak.element)}"
    if copies.input.is_tokens:  # to name a token from further back is a task of recall
        is_certain &= leak.element[-1] == copies.varies.shape[-1] - 1
    if leak.crossing is None:
        lines = lines_of_targets(backward, copies.prediction)
    else:
        lines = lines_of_op(backward, copies.prediction, leak.crossing, _READS_LATER)
    return Violation(
        message=(
            f"A prediction for sample {leak.sample} reads {element} of that sample's input, "
            f"which is its own target. {cause}{arises_at(leak.crossing)}"
        ),
        remedy=remedy,
        lines=lines,
        consequence=_CONSEQUENCE if is_certain else "",
        severity=None if is_certain else "info",
    )
