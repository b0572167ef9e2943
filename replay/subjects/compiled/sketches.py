"""Reduces a result to a short vector, so that many runs of a call can be compared in little memory.

The vector is linear in the tensor and has about its norm. A small tensor is kept whole.
"""

from typing import NamedTuple

import torch

from ranktrace._replay.subjects.compiled.tensor_state import plain_parts

# A tensor is cut into rows of this length, which are summed with several sets of random weights.
_COLUMNS = 512
_SUMS = 8
_ROWS_AT_ONCE = 2048
# From here on a value is a mask, such as `finfo.min`, and would hide all others from a norm.
_MASK_MAGNITUDE = 1e30


class ResultSketch(NamedTuple):
    """What is kept of one tensor."""

    vector: torch.Tensor  # in float64, on the CPU
    elements: int
    non_finite: int  # these count as zero in the vector


def sketch_of(tensor: torch.Tensor) -> ResultSketch:
    """Sketch a tensor of any dtype. Of a sharded tensor, that is this rank's part."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    parts = plain_parts(tensor)
    if not parts or tensor.is_quantized or not parts[0].untyped_storage().nbytes():
        return ResultSketch(torch.zeros(0, dtype=torch.float64), 0, 0)
    values = parts[0].resolve_conj()
    if values.is_complex():
        values = torch.view_as_real(values)
    values = values.reshape(-1)
    if len(values) <= _SUMS * _COLUMNS:
        vector, non_finite = _finite(values)
        return ResultSketch(vector.cpu(), len(values), non_finite)

    generator = torch.Generator().manual_seed(0)
    sums = torch.zeros(_SUMS, _COLUMNS, dtype=torch.float64, device=values.device)
    non_finite = 0
    for chunk in values.split(_ROWS_AT_ONCE * _COLUMNS):
        finite, count = _finite(chunk)
        non_finite += count
        rows = torch.nn.functional.pad(finite, (0, -len(finite) % _COLUMNS)).view(-1, _COLUMNS)
        weights = torch.randn(_SUMS, len(rows), generator=generator, device="cpu")
        sums += weights.to(rows) @ rows
    return ResultSketch(sums.flatten().cpu() / _SUMS**0.5, len(values), non_finite)


def _finite(values: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return a float64 copy with zero for masks and non-finite values, and count the latter."""
    wide = values.double()
    return torch.where(wide.abs() < _MASK_MAGNITUDE, wide, 0), int((~wide.isfinite()).sum())
