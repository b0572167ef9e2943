"""Finds targets that are equal to elements of an input.

Each tensor is seen as columns, which hold one element of every sample. A column of targets that
equals a column of the input is no accident, unless the input repeats itself.
"""

from dataclasses import dataclass

import torch

from ranktrace._replay.subjects.predictions.alignment import MIN_BITS, bits_in
from ranktrace._replay.subjects.predictions.inputs import ModelInput
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.sequences import hashes_of

_MAX_SAMPLES = 64  # these tell columns apart well enough
_MIN_DISTINCT_SHARE = 0.9  # of an input's columns. Below it, whole frames are compared.
_SCALED_TOLERANCE = 1e-5  # between standardised columns; float32 rounds to about 1e-7
_MIN_SCALED_SAMPLES = 8  # fewer points lie on a line by chance
_MIN_SCALED_FEATURES = 3
_BITS_OF_A_FRACTION = 8.0  # even bfloat16 has that many


@dataclass(frozen=True)
class CopiedTargets:
    """The targets of a prediction that are elements of an input. Samples come first throughout."""

    prediction: Prediction
    input: ModelInput
    rows: torch.Tensor  # the prediction's row for each target
    sources: torch.Tensor  # for each target, its index in the flattened sample, or -1
    varies: torch.Tensor  # for each element of the input's sample, whether it can be recognised
    is_certain: bool  # chance cannot explain the match

    @property
    def copied_rows(self) -> torch.Tensor:
        """For each target, whether it is scored and is an element of the input."""
        return self.prediction.scored[self.rows] & (self.sources >= 0)

    @property
    def copied_elements(self) -> torch.Tensor:
        """For each element of the input's sample, whether it is a target, scored or not."""
        mask = torch.zeros(self.varies.numel(), dtype=torch.bool)
        mask[self.sources[self.sources >= 0]] = True
        return mask.view(self.varies.shape)


def find_copies(prediction: Prediction, given: ModelInput, batch_axis: int) -> CopiedTargets | None:
    """Return which of a prediction's targets are elements of an input, if any are."""
    values = given.values.movedim(batch_axis, 0)
    rows = _rows_by_sample(prediction, len(values), batch_axis)
    if prediction.targets is None or rows is None:
        return None
    if given.is_tokens and rows[0].numel() > 1:  # `alignment.py` compares sequences of tokens
        return None
    targets = prediction.targets[rows]
    if targets.is_floating_point() and values.is_floating_point():
        dtype = min(targets.dtype, values.dtype, key=lambda each: each.itemsize)
        targets, values = targets.to(dtype), values.to(dtype)
    sources, varies = _equal_columns(targets, values)
    if varies.float().mean() < _MIN_DISTINCT_SHARE and values.dim() > 2:
        sources, varies = _equal_frames(targets, values) or (sources, varies)
    if (sources < 0).all() and not given.is_tokens:
        sources = _scaled_column(targets, values)
    sources = sources.expand(rows.shape)
    if (sources < 0).all() and targets.numel() == values.numel() > len(values):
        sources, varies = _equal_in_place(targets, values, prediction.scored[rows])
    copied = targets[sources >= 0]
    if not len(copied):
        return None
    fractions = int((copied.unique().double().frac() != 0).sum())
    is_certain = bits_in(copied) + _BITS_OF_A_FRACTION * fractions >= MIN_BITS
    return CopiedTargets(prediction, given, rows, sources, varies, is_certain)


def _rows_by_sample(prediction: Prediction, samples: int, batch_axis: int) -> torch.Tensor | None:
    shape = prediction.shape
    rows = torch.arange(len(prediction.scored)).view(shape)
    for axis in (batch_axis, 0, 1):
        if axis < len(shape) and shape[axis] == samples:
            return rows.movedim(axis, 0)
    if shape and shape[0] % samples == 0:
        if batch_axis == 0:
            return rows.view(samples, -1, *shape[1:])
        return rows.view(-1, samples, *shape[1:]).movedim(1, 0)
    return None


def _equal_columns(
    targets: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    columns = values[:_MAX_SAMPLES].reshape(-1, values[0].numel()).T
    wanted = targets[:_MAX_SAMPLES].reshape(-1, targets[0].numel()).T
    sources, varies = _equal_vectors(wanted, columns)
    return sources.view(targets.shape[1:]), varies.view(values.shape[1:])


def _equal_frames(
    targets: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Most pixels of a simple video are alike in all samples, but its frames differ."""
    size = values[0, 0].numel()
    if targets[0].numel() % size:
        return None
    frames = values.reshape(len(values), -1, size).transpose(0, 1).flatten(1)
    wanted = targets.reshape(len(targets), -1, size).transpose(0, 1).flatten(1)
    found, varies = _equal_vectors(wanted, frames)
    if (found < 0).all():
        return None
    sources = (found[:, None] * size + torch.arange(size)).masked_fill(found[:, None] < 0, -1)
    return sources.view(targets.shape[1:]), varies.repeat_interleave(size).view(values.shape[1:])


def _equal_vectors(wanted: torch.Tensor, known: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the known vector that each wanted one equals or -1, and which known are unique."""
    hashes, order = hashes_of(known).sort()
    is_unique = torch.ones_like(hashes, dtype=torch.bool)
    is_unique[1:] &= hashes[1:] != hashes[:-1]
    is_unique[:-1] &= hashes[1:] != hashes[:-1]
    if known.shape[1] > 1:
        is_unique &= (known != known[:, :1]).any(1)[order]
    wanted_hashes = hashes_of(wanted).contiguous()
    at = torch.searchsorted(hashes, wanted_hashes).clamp(max=len(hashes) - 1)
    found = order[at].masked_fill((hashes[at] != wanted_hashes) | ~is_unique[at], -1)
    return found, is_unique[order.argsort()]


def _scaled_column(targets: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A label that is among a table's features has often been standardised with them."""
    sources = torch.full(targets.shape[1:], -1)
    is_table = values.dim() == 2 and values.shape[1] >= _MIN_SCALED_FEATURES
    if not is_table or sources.numel() > 1 or len(values) < _MIN_SCALED_SAMPLES:
        return sources
    columns, wanted = _standardised(values), _standardised(targets.reshape(-1, 1))
    # In a pure wave or ramp, each value is a scaled copy of earlier ones.
    if (hashes_of(columns.T.abs().mul(100).round()).unique().numel()) < values.shape[1]:
        return sources
    (equal,) = ((columns - wanted).abs().amax(0) < _SCALED_TOLERANCE).nonzero(as_tuple=True)
    return sources.fill_(equal[0]) if len(equal) == 1 else sources


def _standardised(columns: torch.Tensor) -> torch.Tensor:
    columns = columns.double()
    return (columns - columns.mean(0)) / columns.std(0)


def _equal_in_place(
    targets: torch.Tensor, values: torch.Tensor, scored: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compare the scored targets with the input's elements at the same places, at any one scale.

    No whole column is equal if each sample was masked differently, or if pixels are classes.
    """
    places = torch.arange(values[0].numel()).view(targets.shape[1:]).expand(targets.shape)
    wanted, known = targets[scored], values.reshape(targets.shape)[scored]
    distances = _standardised(wanted[:, None]) - _standardised(known[:, None])
    if not (distances.abs() < _SCALED_TOLERANCE).all():
        places = torch.full_like(places, -1)
    return places, torch.ones(values.shape[1:], dtype=torch.bool)
