"""Finds documents that are packed into one row, by positions that restart."""

from dataclasses import dataclass

import torch

from ranktrace._replay.subjects.predictions.companions import shaped_like
from ranktrace._replay.subjects.predictions.padding import Padding

_MIN_LONGEST = 3  # a mask also counts from zero to one


@dataclass(frozen=True)
class Documents:
    """The documents in a batch of sequences. Each tensor has the samples first."""

    positions: torch.Tensor  # of each token within its document, from 0
    numbers: torch.Tensor  # of each token's document within its row, from 0; -1 for padding
    have_one_length: bool  # as have the lines of an image or the days of a series, too


def find_documents(
    shape: torch.Size, companions: list[torch.Tensor], padding: Padding | None
) -> Documents | None:
    """Return the documents, if any row has several."""
    for companion in shaped_like(companions, shape):
        first = int(companion.min())
        positions = companion - first
        if first not in (0, 1) or positions.max() < _MIN_LONGEST - 1:
            continue
        is_real = torch.ones(shape, dtype=torch.bool) if padding is None else ~padding.mask
        # Padding that is not known as such has positions of zero.
        is_real &= (positions > 0) | (positions.roll(-1, 1) > 0)
        starts = (positions == 0) & is_real
        counts_on = positions[:, 1:] == positions[:, :-1] + 1
        follows_real = is_real[:, 1:] & is_real[:, :-1]
        if not (counts_on | starts[:, 1:] | ~follows_real).all():
            continue
        restarts = starts[:, 1:] & follows_real
        if not restarts.any() or (is_real[:, 0] & ~starts[:, 0]).all():
            continue
        numbers = torch.cat([restarts[:, :1] & False, restarts], dim=1).cumsum(1)
        lengths = positions[:, :-1][restarts]
        is_regular = len(lengths.unique()) == 1 and lengths[0] == positions.max()
        return Documents(positions, numbers.masked_fill(~is_real, -1), bool(is_regular))
    return None
