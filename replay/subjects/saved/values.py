"""Finds one tensor's values in others: equal, rounded to 16 bits, rearranged, scaled or merged."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
_CHUNK = 1 << 20  # elements that are widened or searched at once
_SAMPLE = 256
# What is left of a fit when one tensor was computed from the others, in float32 and in 16 bits.
# Rounding to 8-bit integers leaves 4e-3, and a best or averaged checkpoint more.
_FIT = 1e-3
_FIT_IN_16_BITS = 0.1


class Moments(NamedTuple):
    """What stays the same when a tensor's elements are put into another order."""

    elements: int
    total: float
    squares: float

    def equals(self, other: "Moments") -> bool:
        """Sums in float64 differ by 1e-15 with their order."""
        tolerance = 1e-12 * math.sqrt(self.squares * self.elements)
        return (
            self.elements == other.elements
            and abs(self.total - other.total) <= tolerance
            and math.isclose(self.squares, other.squares, rel_tol=1e-12)
        )


def moments_of(tensor: torch.Tensor) -> Moments:
    """Return a tensor's size, sum and sum of squares."""
    total = squares = 0.0
    for chunk in tensor.detach().flatten().split(_CHUNK):
        wide = chunk.double() if chunk.is_cuda else chunk.to("cpu").double()
        total += float(wide.sum())
        squares += float(wide.dot(wide))
    return Moments(tensor.numel(), total, squares)


def precision_of(tensor: torch.Tensor) -> torch.dtype:
    """Return the 16-bit dtype that holds all of a tensor's values, or else its own dtype."""
    sample = sample_of(tensor)
    if tensor.itemsize > 2 and sample.unique().numel() > 2:  # any dtype holds zeros and ones
        for dtype in HALF_DTYPES:
            if sample.to(dtype).to(sample.dtype).equal(sample):
                return dtype
    return tensor.dtype


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few elements from all over a tensor, on the CPU."""
    count = min(tensor.numel(), _SAMPLE)
    positions = torch.arange(count, device=tensor.device) * tensor.numel() // max(count, 1)
    return tensor.detach().take(positions).cpu()


def is_stored_in(value: torch.Tensor, stored: torch.Tensor) -> bool:
    """Return whether `stored` is `value`, perhaps rounded to the precision that it has."""
    if value.shape != stored.shape:
        return False
    dtype = precision_of(stored)
    if not sample_of(value).to(dtype).equal(sample_of(stored).to(dtype)):
        return False
    return value.to(dtype).equal(stored.to(value.device, dtype))


def has_same_elements(value: torch.Tensor, stored: torch.Tensor) -> bool:
    """Return whether `stored` has the elements of `value`, perhaps rounded, in any order."""
    if value.numel() != stored.numel():
        return False
    dtype = precision_of(stored)
    if float(value.max().to(dtype)) != float(stored.max()):  # which is much quicker
        return False
    return moments_of(value.to(dtype)).equals(moments_of(stored))


def share_found(value: torch.Tensor, among: Iterable[torch.Tensor]) -> float:
    """Return the share of a tensor's elements that occur anywhere in the others.

    0 if the others hold so many numbers of their precision that any would be found by chance.
    """
    sample = sample_of(value).float()
    sample = sample[sample != 0]
    if not sample.numel():
        return 0.0
    found = torch.zeros(len(sample), dtype=torch.bool)
    found_by_chance = torch.zeros(len(sample), dtype=torch.bool)
    for tensor in among:
        dtype = min(precision_of(tensor), precision_of(value), key=lambda each: each.itemsize)
        wanted = sample.to(dtype)
        neighbours = (wanted.double() * (1 + 4 * torch.finfo(dtype).eps)).to(dtype)
        hits = _occur(torch.cat([wanted, neighbours]), tensor)
        found |= hits[: len(sample)]
        found_by_chance |= hits[len(sample) :]
    return 0.0 if found_by_chance.float().mean() > 0.5 else float(found.float().mean())


def _occur(wanted: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    distinct, place_of_wanted = wanted.float().to(tensor.device).unique(return_inverse=True)
    occurs = torch.zeros_like(distinct, dtype=torch.bool)
    for chunk in tensor.detach().flatten().split(_CHUNK):
        values = chunk.to(wanted.dtype).float()
        places = torch.searchsorted(distinct, values).clamp(max=len(distinct) - 1)
        occurs[places[distinct[places] == values]] = True
    hits: torch.Tensor = occurs[place_of_wanted].cpu()
    return hits


def similarity(value: torch.Tensor, other: torch.Tensor) -> float:
    """Return the cosine between two tensors of one shape, or between a matrix and a transpose."""
    layouts = [other] if other.shape == value.shape else []
    if other.dim() == 2 and other.T.shape == value.shape:
        layouts.append(other.T)
    own = sample_of(value).double()
    cosines = [torch.cosine_similarity(own, sample_of(each).double(), dim=0) for each in layouts]
    return float(max(cosines, default=0.0))


def is_scaled_by_row(value: torch.Tensor, scaled: torch.Tensor) -> bool:
    """Return whether each row is a multiple of that of `value`, as after folding a norm layer."""
    if value.shape != scaled.shape or value.dim() < 2 or value[0].numel() < 3:
        return False
    rows = value.flatten(1)[:_SAMPLE].double().cpu()
    scaled_rows = scaled.flatten(1)[:_SAMPLE].double().cpu()
    factors = (rows * scaled_rows).sum(1) / rows.square().sum(1).clamp(min=1e-300)
    error = (scaled_rows - factors[:, None] * rows).norm()
    return bool(factors.all() and error < _FIT / 10 * scaled_rows.norm())


def merge_factor(
    base: torch.Tensor, merged: torch.Tensor, first: torch.Tensor, second: torch.Tensor
) -> float | None:
    """Return `s` if `merged` is `base + s * first @ second`, with any of them transposed."""
    if base.shape != merged.shape or min(base.dim(), first.dim(), second.dim()) < 2:
        return None
    change = (merged.to(base.device).float() - base.float()).flatten(1)
    tolerance = _FIT_IN_16_BITS if precision_of(merged).itemsize == 2 else _FIT
    tolerance = tolerance * change.norm() + torch.finfo(torch.float32).eps * base.float().norm()
    for left in (first.flatten(1), first.flatten(1).T):
        for right in (second.flatten(1), second.flatten(1).T):
            if left.shape[1] != right.shape[0] or left.shape[0] * right.shape[1] != change.numel():
                continue
            if left.shape[1] > min(left.shape[0], right.shape[1]):  # an adapter has a low rank
                continue
            product = (left.float() @ right.float()).reshape(change.shape)
            factor = (change * product).sum() / product.square().sum()
            if change.any() and (change - factor * product).norm() < tolerance:
                return float(factor)
    return None
