"""Finds padding: one repeated value at the ends of rows, which differ in their lengths."""

from dataclasses import dataclass

import torch

from ranktrace._replay.subjects.predictions.companions import shaped_like

# Without a mask, a token is padding only if its runs have this many different lengths, one of them
# is this long, and this share of its uses is in them.
_MIN_DIFFERENT_LENGTHS = 3
_MIN_LONGEST_RUN = 3
_MIN_SHARE_IN_RUNS = 0.8


@dataclass(frozen=True)
class Padding:
    """Where a batch of sequences is padded. Each tensor has the samples first."""

    mask: torch.Tensor  # what is certainly padding
    runs: torch.Tensor  # all of the token's runs at the ends, also where it is a real end token
    token: int
    is_declared: bool  # the program has a mask or lengths for it


def find_padding(
    tokens: torch.Tensor, companions: list[torch.Tensor], collated: torch.Tensor | None = None
) -> Padding | None:
    """Return the padding of a batch of tokens. `collated` has the rows' lengths, if known."""
    masks = [mask for mask in declared_masks(companions, tokens.shape) if _covers_one(mask, tokens)]
    is_declared = bool(masks)
    if collated is not None and collated.shape == tokens.shape[:1]:
        for mask in _masks_of_lengths(collated.clamp(max=tokens.shape[1]), tokens.shape[1]):
            if _covers_one(mask, tokens):
                masks.append(mask)
    if not masks:
        masks = _unmistakable_runs(tokens)
    if not masks:
        return None
    # Where the end token pads, a mask that was made by comparing with it covers the real one too.
    mask = min(masks, key=lambda each: int(each.sum()))
    token = int(tokens[mask][0])
    return Padding(mask, _runs_at_ends(tokens == token), token, is_declared)


def declared_masks(companions: list[torch.Tensor], shape: torch.Size) -> list[torch.Tensor]:
    """Return all that may mark padding: masks of either sense, and what lies beyond lengths."""
    samples, length = shape
    masks = []
    for companion in shaped_like(companions, shape):
        if companion.min() == 0 and companion.max() == 1:
            masks += [companion == 0, companion == 1]
    for companion in companions:
        if companion.shape == (samples,) and companion.min() > 0 and companion.max() <= length:
            masks += _masks_of_lengths(companion, length)
    return [mask for mask in masks if _is_at_ends(mask)]


def _masks_of_lengths(lengths: torch.Tensor, length: int) -> list[torch.Tensor]:
    on_the_right = torch.arange(length) >= lengths[:, None]
    return [on_the_right, on_the_right.flip(1)]


def _is_at_ends(mask: torch.Tensor) -> bool:
    counts = mask.sum(1)
    differ = len(counts.unique()) > 1 or (len(counts) == 1 and counts[0] > 1)
    return bool(differ and not mask.all(1).any() and torch.equal(mask, _runs_at_ends(mask)))


def _covers_one(mask: torch.Tensor, tokens: torch.Tensor) -> bool:
    """Return whether a mask covers one value only, of tokens that are no mask themselves."""
    return len(tokens[mask].unique()) == 1 and len(tokens[~mask].unique()) > 2


def _runs_at_ends(mask: torch.Tensor) -> torch.Tensor:
    return _leading_run(mask) | _leading_run(mask.flip(1)).flip(1)


def _leading_run(mask: torch.Tensor) -> torch.Tensor:
    return mask.int().cumprod(1).bool()


def _unmistakable_runs(tokens: torch.Tensor) -> list[torch.Tensor]:
    found = []
    for is_trailing in (True, False):
        rows = tokens.flip(1) if is_trailing else tokens
        uses = rows == rows[:, 0].mode().values
        runs = _leading_run(uses)
        lengths = runs.sum(1)
        if (
            len(lengths.unique()) >= _MIN_DIFFERENT_LENGTHS
            and _MIN_LONGEST_RUN <= lengths.max() < tokens.shape[1]
            and runs.sum() >= _MIN_SHARE_IN_RUNS * uses.sum()
            and _covers_one(runs, rows)
        ):
            found.append(runs.flip(1) if is_trailing else runs)
    return found
