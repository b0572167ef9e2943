"""Checks that the token with which each sequence ends is a scored target."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.alignment import align
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.companions import collated_lengths
from ranktrace._replay.subjects.predictions.documents import Documents
from ranktrace._replay.subjects.predictions.lines import lines_of_targets
from ranktrace._replay.subjects.predictions.padding import Padding, find_padding
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.readings import read_aligned_targets
from ranktrace._replay.verify.experiment import Violation, experiment

_MIN_ENDS = 3  # fewer sequences end alike by chance. Two do for the padding's own token.
_MIN_SHARE = 0.7  # of the sequences, that end in the token. The others may be cut off.


class _Text(NamedTuple):
    """Tokens that are a prediction's targets, with the samples first."""

    tokens: torch.Tensor
    scored: torch.Tensor
    padding: Padding | None
    documents: Documents | None


@experiment(
    "end-not-scored",
    group="targets",
    subject="backward",
    category="loss",
    severity="warning",
    explained_by=["reads-own-target", "target-shift"],
)
def run(backward: TapedBackward) -> Iterator[Violation]:
    """A language model's sequences end in one token, and that is never scored.

    **Why it matters.** The model does not learn to stop, and generates until it is cut off. This
    happens when the end token also pads, and the collator ignores every label with that id.

    ```python
    labels[labels == tokenizer.pad_token_id] = -100  # which is eos_token_id
    ```

    **Fix.** Mask the labels by the attention mask or by the lengths, or pad with another token.

    **Not reported.** Sequences without a common last token. A newline that a chat template puts
    after the scored end token. An end token that also pads, unless a mask, lengths or a call of
    `pad_sequence` within the step shows where the padding begins.
    """
    analysis = backward.shared(PredictionAnalysis)
    analysis.require_targets()
    for aligned in backward.shared(read_aligned_targets):
        if not aligned.is_next_token or any(each.reads_later for each in aligned.screened):
            continue
        sequence = aligned.sequence
        scored = torch.zeros_like(sequence.tokens, dtype=torch.bool)
        for prediction, alignment in sequence.alignments.items():
            scored |= alignment.mask_of_targets(prediction.scored, scored.shape)
        texts = [_Text(sequence.tokens, scored, sequence.padding, sequence.documents)]
        if len(analysis.all_predictions) == 1:
            texts += _separate_targets(backward, aligned.prediction, sequence.tokens)
        for text in texts:
            if message := _unscored_end(text):
                yield Violation(
                    message=message,
                    remedy="Mask the labels by position and not by value, and keep the last one.",
                    lines=lines_of_targets(backward, aligned.prediction),
                    consequence="The model does not learn to stop.",
                )
                return


def _separate_targets(
    backward: TapedBackward, prediction: Prediction, inputs: torch.Tensor
) -> Iterator[_Text]:
    """A decoder's inputs lack the end token if the batch has the targets in another tensor."""
    for batch in backward.batches:
        for read in batch.reads.values():
            if read.value.dtype is not torch.long or len(read.shape) != 2:
                continue
            tokens = read.contents().cpu()
            tokens = tokens if len(tokens) == len(inputs) else tokens.T
            if len(tokens) != len(inputs) or tokens.min() < 0 or torch.equal(tokens, inputs):
                continue
            # The step's masks may be those of the inputs, which are one position off.
            padding = find_padding(tokens, [], collated_lengths(read))
            alignment = align(prediction, tokens, padding)
            if alignment is not None and alignment.is_exact:
                scored = alignment.mask_of_targets(prediction.scored, tokens.shape)
                yield _Text(tokens, scored, padding, None)


def _unscored_end(text: _Text) -> str | None:
    tokens, scored = text.tokens, text.scored
    is_real = torch.ones_like(scored) if text.padding is None else ~text.padding.mask
    is_last = is_real.clone()
    is_last[:, :-1] &= ~is_real[:, 1:]
    if text.documents is not None:
        is_last[:, :-1] |= is_real[:, :-1] & (text.documents.numbers.diff() != 0)
    # Only the ends of what is scored count: a prompt may be left out altogether.
    follows_scored = torch.zeros_like(scored)
    follows_scored[:, 1:] = scored[:, :-1]
    is_last &= follows_scored
    if not is_last.any():
        return None
    token = int(tokens[is_last].mode().values)
    ends = is_last & (tokens == token)
    also_pads = text.padding is not None and token == text.padding.token
    needed = max(_MIN_ENDS - also_pads, _MIN_SHARE * int(is_last.sum()))
    if int(ends.sum()) < needed or scored[ends].any():
        return None
    if not also_pads and _is_trailer(tokens, ends, token):
        return None
    message = (
        f"{int(ends.sum())} sequences end in token {token}. The token before it is scored in each, "
        "and the end itself in none."
    )
    return message + (f" Token {token} is also the padding." if also_pads else "")


def _is_trailer(tokens: torch.Tensor, ends: torch.Tensor, token: int) -> bool:
    """A token that is used elsewhere too, and always follows one other, trails the real end."""
    before = tokens[ends.roll(-1, 1)]
    return len(before.unique()) == 1 and bool(((tokens == token) & ~ends).any())
