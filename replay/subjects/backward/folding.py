"""Small summaries of large tensors, by which those are compared without being kept."""

import torch

# A prime, so that no row or column of a matrix falls on one place. With this many numbers, a
# distance between two folds is within a few percent of that between their tensors.
_FOLD_LENGTH = 1021


def fold(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sums of every 1021st element. It is linear, and exact for a small tensor."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    flat = tensor.reshape(-1)
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    if len(flat) <= _FOLD_LENGTH:
        return flat.to(dtype, copy=True)
    rest = len(flat) % _FOLD_LENGTH
    folded = flat[rest:].view(-1, _FOLD_LENGTH).sum(0, dtype=dtype)
    folded[:rest] += flat[:rest].to(dtype)
    return folded


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two flat tensors are equal, with NaN equal to NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
