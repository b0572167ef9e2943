"""Tells a NaN that new memory came with from one that native code has written there since.

Uninitialised memory may hold anything, so each NaN or Inf that it comes with is replaced by a NaN
whose bits no arithmetic produces. Finite contents stay, as a program may read them without harm.
"""

from collections.abc import Iterator

import torch

# For each dtype: the integers of its size, our NaN, and the NaN that torch fills new memory with.
_NAN_BITS = {
    torch.float16: (torch.int16, 0x7EA5, 0x7E00),
    torch.bfloat16: (torch.int16, 0x7FE5, 0x7FC0),
    torch.float32: (torch.int32, 0x7FE5A5A5, 0x7FC00000),
    torch.float64: (torch.int64, 0x7FFDA5A5A5A5A5A5, 0x7FF8000000000000),
}
_ELEMENTS_AT_ONCE = 1 << 24  # bounds the temporary masks


def mark_garbage(new: torch.Tensor, *, everywhere: bool) -> None:
    """Mark the NaN and Inf in a tensor that has just been allocated, or all of its elements."""
    if not can_be_marked(new.dtype) or _is_filled_by_torch():
        return
    integers, marker, _ = _NAN_BITS[new.dtype]
    for piece in _pieces(new.new_empty(0).set_(new.untyped_storage())):
        if everywhere:
            piece.view(integers).fill_(marker)
        else:
            piece.view(integers).masked_fill_(~piece.isfinite(), marker)


def can_be_marked(dtype: torch.dtype) -> bool:
    """Whether a dtype has enough NaNs to spare one."""
    return dtype in _NAN_BITS


def count_garbage(tensor: torch.Tensor) -> int:
    """Return how many elements still have the mark of new memory."""
    if not can_be_marked(tensor.dtype):
        return 0
    integers, marker, torchs_marker = _NAN_BITS[tensor.dtype]
    wanted = torchs_marker if _is_filled_by_torch() else marker
    return sum(int((piece.view(integers) == wanted).sum()) for piece in _pieces(tensor))


def is_only_garbage(tensor: torch.Tensor) -> bool:
    """Whether each NaN or Inf in a tensor has the mark of new memory."""
    non_finite = sum(int((~piece.isfinite()).sum()) for piece in _pieces(tensor))
    return count_garbage(tensor) == non_finite


def _is_filled_by_torch() -> bool:
    """With deterministic algorithms it is. Those bits are left, since the recording had them."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return is_deterministic and bool(torch.utils.deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    values = tensor.reshape(-1)
    for start in range(0, len(values), _ELEMENTS_AT_ONCE):
        yield values[start : start + _ELEMENTS_AT_ONCE]
