"""Finds the shift at which a prediction's targets are the tokens of a sequence, by their values."""

from dataclasses import dataclass

import torch

from ranktrace._replay.subjects.predictions.padding import Padding
from ranktrace._replay.subjects.predictions.prediction import Layout, Prediction

_SHIFTS = (1, 0, 2, -1, 3, -2, 4, -3, 5, 6, 7, 8)  # of those that fit equally, the first is taken
_MIN_SHARE = 0.7  # of the targets; the rest may be the edges of short chunks
_EXACT_SHARE = 0.98
# What matches must hold this much information, so that chance explains one match in a million.
MIN_BITS = 20.0


@dataclass(frozen=True)
class Alignment:
    """Where in a sequence the rows of a prediction are, and where their targets are."""

    samples: torch.Tensor  # for each row, as are the next three
    positions: torch.Tensor  # at which it is computed
    target_positions: torch.Tensor  # which may lie outside the sequence
    compared: torch.Tensor  # whether it is scored, and a real token is at the target's position
    matches: torch.Tensor  # whether it is compared, and that token is its target

    @property
    def share(self) -> float:
        """The share of the compared rows that match."""
        return int(self.matches.sum()) / max(int(self.compared.sum()), 1)

    @property
    def is_exact(self) -> bool:
        """Whether the targets are the tokens. Those of a denoiser are only most of them."""
        return self.share >= _EXACT_SHARE

    def mask_of_targets(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Return the places in the sequence of some rows' targets."""
        rows = rows & (self.target_positions >= 0) & (self.target_positions < shape[1])
        mask = torch.zeros(shape, dtype=torch.bool)
        mask[self.samples[rows], self.target_positions[rows]] = True
        return mask


def bits_in(values: torch.Tensor) -> float:
    """Return the information in values that are drawn independently, by their own frequencies."""
    counts = values.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / counts.sum()).log2()).sum())


def align(
    prediction: Prediction, tokens: torch.Tensor, padding: Padding | None
) -> Alignment | None:
    """Return the alignment at which most targets are tokens, if there are enough of those."""
    if prediction.is_real or prediction.targets is None:
        return None
    is_real = torch.ones_like(tokens, dtype=torch.bool) if padding is None else ~padding.runs
    best = None
    for layout in prediction.layouts(*tokens.shape):
        found = _best_in_layout(prediction, tokens, is_real, layout)
        if best is None or found.matches.sum() > best.matches.sum():
            best = found
    if best is None or best.share < _MIN_SHARE:
        return None
    wanted = prediction.scored
    if padding is not None:
        wanted = wanted & (prediction.targets != padding.token)
    if (
        2 * best.matches.sum() < wanted.sum()
        or bits_in(prediction.targets[best.matches]) < MIN_BITS
    ):
        return None
    return best


def _best_in_layout(
    prediction: Prediction, tokens: torch.Tensor, is_real: torch.Tensor, layout: Layout
) -> Alignment:
    """Rows may follow a prefix that is not among the tokens, or be those of the last tokens."""
    assert prediction.targets is not None
    samples, length = tokens.shape
    surplus = layout.length - length
    starts = [0, -surplus] if surplus < -max(_SHIFTS) else [min(-surplus, 0)]

    def aligned(positions: torch.Tensor, shifts: torch.Tensor | int) -> Alignment:
        at = positions + shifts
        cell = (layout.samples, at.clamp(0, length - 1))
        compared = prediction.scored & (at >= 0) & (at < length) & is_real[cell]
        matches = compared & (tokens[cell] == prediction.targets)
        return Alignment(layout.samples, positions, at, compared, matches)

    candidates = [aligned(layout.steps + start, shift) for start in starts for shift in _SHIFTS]
    best = max(candidates, key=lambda each: int(each.matches.sum()))
    # Periodic tokens fit several shifts, which differ only in how many rows they leave outside.
    for candidate in candidates:
        if candidate.share == 1 and 2 * candidate.matches.sum() > best.matches.sum():
            return candidate
    if best.is_exact or surplus > 0:
        return best
    # Samples that were prepared in different ways may each have their own shift.
    shifts = best.target_positions - best.positions
    poor = _shares_by_sample(best, samples) < _MIN_SHARE / 2
    for candidate in candidates:
        for sample in (poor & (_shares_by_sample(candidate, samples) == 1)).nonzero().flatten():
            rows = layout.samples == sample
            if bits_in(prediction.targets[rows & candidate.matches]) >= MIN_BITS / 2:
                shifts[rows] = (candidate.target_positions - best.positions)[rows]
                poor[sample] = False
    return aligned(best.positions, shifts)


def _shares_by_sample(alignment: Alignment, samples: int) -> torch.Tensor:
    matches = alignment.samples[alignment.matches].bincount(minlength=samples)
    return matches / alignment.samples[alignment.compared].bincount(minlength=samples)
