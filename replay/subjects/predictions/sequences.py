"""`InputSequence`: an input as samples of positions, with its padding, documents and alignments."""

from dataclasses import dataclass, field

import torch

from ranktrace._replay.subjects.predictions.alignment import Alignment, align
from ranktrace._replay.subjects.predictions.companions import Companions, collated_lengths
from ranktrace._replay.subjects.predictions.documents import Documents, find_documents
from ranktrace._replay.subjects.predictions.inputs import ModelInput
from ranktrace._replay.subjects.predictions.padding import Padding, find_padding
from ranktrace._replay.subjects.predictions.prediction import Layout, Prediction

_MAX_FRAME_AXES = 3  # an input with more axes is an image or a video, which is seldom padded


@dataclass(eq=False)
class InputSequence:
    """Tokens, or frames of real values."""

    input: ModelInput
    batch_axis: int | None  # None if the input is one sequence
    time_axis: int
    tokens: torch.Tensor  # with the samples first. A frame is represented by its hash.
    padding: Padding | None = None
    documents: Documents | None = None
    alignments: dict[Prediction, Alignment] = field(default_factory=dict)

    def by_position(self, influence: torch.Tensor) -> torch.Tensor:
        """Return the largest influence at each position of each sample."""
        return as_frames(influence, self.batch_axis, self.time_axis).amax(-1)

    def layout_of(self, prediction: Prediction) -> Layout | None:
        """Return the sample and position of each row, if there is a row for each position."""
        length = self.tokens.shape[1]
        if alignment := self.alignments.get(prediction):
            return Layout(alignment.samples, alignment.positions.clamp(0, length - 1), length)
        for layout in prediction.layouts(*self.tokens.shape):
            if layout.length in (length, length - 1):
                return layout
        return None

    @property
    def is_shifted(self) -> bool:
        """Whether some targets are its tokens at other positions, which shows its time axis."""
        alignments = self.alignments.values()
        return any((each.target_positions != each.positions).any() for each in alignments)


def as_frames(tensor: torch.Tensor, batch_axis: int | None, time_axis: int) -> torch.Tensor:
    """Return a tensor with the three axes of samples, positions and features."""
    if batch_axis is None:
        tensor = tensor.movedim(time_axis, 0)[None]
    else:
        tensor = tensor.movedim((batch_axis, time_axis), (0, 1))
    return tensor.reshape(*tensor.shape[:2], -1)


def hashes_of(vectors: torch.Tensor) -> torch.Tensor:
    """Return one integer for each vector along the last axis. Equal vectors get the same one."""
    bits = (vectors.float() + 0.0).view(torch.int32).long()  # the sum turns -0.0 into 0.0
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(1 << 62, vectors.shape[-1:], generator=generator)
    return (bits * (2 * factors + 1)).sum(-1)


def as_sequence(
    given: ModelInput,
    batch_axis: int,
    predictions: list[Prediction],
    companions: Companions,
) -> InputSequence | None:
    """Return an input as a sequence, unless it has no axis that could be time."""
    if not given.is_tokens:
        return _as_real_sequence(given, batch_axis, companions)
    if given.values.dim() == 1:
        sequence = InputSequence(given, None, 0, given.values[None])
    elif given.values.dim() == 2:
        tokens = given.values.movedim(batch_axis, 0)
        sequence = InputSequence(given, batch_axis, 1 - batch_axis, tokens)
    else:
        return None
    if sequence.tokens.shape[1] == 1:
        return None
    collated = collated_lengths(given.ids) if given.ids else None
    sequence.padding = find_padding(sequence.tokens, companions.all, collated)
    sequence.documents = find_documents(
        sequence.tokens.shape, companions.of_model, sequence.padding
    )
    for prediction in predictions:
        if given in prediction.inputs:
            alignment = align(prediction, sequence.tokens, sequence.padding)
            if alignment is not None:
                sequence.alignments[prediction] = alignment
    return sequence


def _as_real_sequence(
    given: ModelInput, batch_axis: int, companions: Companions
) -> InputSequence | None:
    """Time is the axis that is padded or packed, or else the first one after the samples."""
    shape = given.values.shape
    axes = [axis for axis in range(len(shape)) if axis != batch_axis and shape[axis] > 1]
    if len(axes) >= _MAX_FRAME_AXES:
        return None
    candidates = []
    for axis in axes:
        tokens = hashes_of(as_frames(given.values, batch_axis, axis))
        sequence = InputSequence(given, batch_axis, axis, tokens)
        padding = find_padding(tokens, companions.all)
        if padding is not None and padding.is_declared:  # real data has runs of zeros too
            sequence.padding = padding
        sequence.documents = find_documents(tokens.shape, companions.of_model, sequence.padding)
        if sequence.padding or sequence.documents:
            return sequence
        candidates.append(sequence)
    return candidates[0] if len(candidates) == 2 else None
