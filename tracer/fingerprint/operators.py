"""The fingerprint in plain torch operators, for tensors on any device.

No value is read on the host and no tensor is copied from it, so the host never waits. Only
deterministic operators are used. torch has little arithmetic on uint64, so words are int64, which
wraps in the same way.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ranktrace._tracer.fingerprint.dtypes import element_of
from ranktrace._tracer.fingerprint.encodings import Encoding
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.fingerprint.readable import extent_of
from ranktrace._tracer.fingerprint.reference import (
    GOLDEN,
    HASH_SALT,
    SPLITMIX_FIRST,
    SPLITMIX_SECOND,
    length_term,
    signed,
)
from ranktrace._tracer.fingerprint.walk import StridedWalk
from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS

# Numbers at a time, which bounds the device memory used. A multiple of 32.
CHUNK = 1 << 20

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(tensor: Tensor, placement: Placement | None) -> Tensor:
    """Return the bytes of a FINGERPRINT row, as int64 on the `materialised` tensor's device."""
    encoding, parts = element_of(tensor.dtype)
    indices = whole_indices(placement, tensor.shape).split(parts)
    numbers = _Numbers(tensor, parts)
    initial = math.nan if encoding is Encoding.OPAQUE else 0.0
    norm = torch.full((1,), initial, dtype=torch.float64, device=tensor.device)
    max_abs = norm.clone()
    sketch = norm.repeat(SKETCH_BUCKETS)
    nonfinite = torch.zeros(1, dtype=torch.int64, device=tensor.device)

    if encoding is not Encoding.OPAQUE:
        dtype = getattr(torch, encoding.name.lower())
        for first, runs, length in _pieces(numbers.count, indices.run_length):
            values = numbers.bits(first, runs * length).view(dtype).to(torch.float64)
            nonfinite += values.isfinite().logical_not().sum()
            values = values.nan_to_num(0.0, 0.0, 0.0)
            largest = values.abs().max()
            max_abs = torch.maximum(max_abs, largest)
            scale = largest.clamp_min(torch.finfo(torch.float64).tiny)
            norm = torch.hypot(norm, scale * (values / scale).square().sum().sqrt())
            starts = indices.at(_arange(0, runs, tensor.device) * length + first)
            sketch += _sketch(values.view(runs, length), starts)

    fields = (_hash(numbers), norm, max_abs, nonfinite, sketch.to(torch.float32))
    return torch.cat([field.view(torch.int64) for field in fields])


def as_integers(tensor: Tensor) -> Tensor:
    """Return a view of a tensor's bits, so that no copy can alter a NaN or a `bool`."""
    return tensor.detach().view(_INTEGERS_BY_SIZE.get(tensor.itemsize, tensor.dtype))


class _Numbers:
    """A tensor's numbers in logical order, as integers so that no copy can alter a NaN."""

    def __init__(self, tensor: Tensor, parts: int) -> None:
        self.count = tensor.numel() * parts
        self.itemsize = tensor.itemsize // parts
        self.device = tensor.device
        self._offsets = StridedWalk.over(0, tensor.shape, tensor.stride()).split(parts)
        if self.count:
            memory = tensor.detach().as_strided((extent_of(tensor),), (1,))
            self._memory = memory.view(_INTEGERS_BY_SIZE[self.itemsize])

    def bits(self, first: int, count: int) -> Tensor:
        if self._offsets.run_length == self.count:
            return self._memory[first : first + count]
        offsets = self._offsets.at(_arange(first, first + count, self.device))
        return self._memory.index_select(0, offsets)


def _hash(numbers: _Numbers) -> Tensor:
    device, itemsize = numbers.device, numbers.itemsize
    length = signed(length_term(numbers.count * itemsize))
    total = torch.full((1,), length, dtype=torch.int64, device=device)
    for first in range(0, numbers.count, CHUNK):
        bits = numbers.bits(first, min(CHUNK, numbers.count - first))
        # The copy pads the last word, and aligns a view that starts within one.
        words = torch.zeros((bits.nbytes + 7) // 8, dtype=torch.int64, device=device)
        words.view(bits.dtype)[: len(bits)].copy_(bits)
        first_ordinal = first * itemsize // 8 + 1
        words ^= _arange(first_ordinal, first_ordinal + len(words), device) * signed(GOLDEN)
        total += _scramble(_scramble(words) ^ signed(HASH_SALT)).sum()
    return total


def _pieces(count: int, run_length: int) -> Iterator[tuple[int, int, int]]:
    """Cut the numbers into chunks: several short runs of consecutive indices, or part of a long
    one.

    Yield each chunk's first position, its number of runs and their length.
    """
    if count == 0:
        return
    if run_length > CHUNK:
        for run in range(0, count, run_length):
            for done in range(0, run_length, CHUNK):
                yield run + done, 1, min(CHUNK, run_length - done)
    else:
        step = max(1, CHUNK // (32 * _rows_touched(run_length))) * run_length
        for first in range(0, count, step):
            yield first, min(step, count - first) // run_length, run_length


def _rows_touched(run_length: int) -> int:
    """The most rows of 32 indices that a run can reach into."""
    return (run_length + 30) // 32 + 1


def _sketch(values: Tensor, starts: Tensor) -> Tensor:
    """The sketch of `values[run]`, which lie at consecutive indices from `starts[run]`.

    Each bucket fetches its number from every row: scattering would add in no fixed order.
    """
    runs, length = values.shape
    starts = starts.view(runs, 1, 1)
    rows = (starts >> 5) + _arange(0, _rows_touched(length), values.device).view(1, -1, 1)
    keys = _splitmix64(rows)
    lanes = (_arange(0, SKETCH_BUCKETS, values.device) - _shift_right(keys, 59)) & 31
    positions = (rows * 32 - starts) + lanes
    nearest = positions.clamp(0, length - 1)
    fetched = values.gather(1, nearest.view(runs, -1)).view(positions.shape)
    fetched.masked_fill_(positions != nearest, 0.0)
    fetched *= 1 - 2 * ((keys >> lanes) & 1)
    return fetched.sum(dim=(0, 1))


def _scramble(z: Tensor) -> Tensor:
    low, high = z & 0xFFFFFFFF, _shift_right(z, 32)
    return low * high + (low << 32 | high)


def _splitmix64(rows: Tensor) -> Tensor:
    z = (rows + 1) * signed(GOLDEN)
    z = (z ^ _shift_right(z, 30)) * signed(SPLITMIX_FIRST)
    z = (z ^ _shift_right(z, 27)) * signed(SPLITMIX_SECOND)
    return z ^ _shift_right(z, 31)


def _shift_right(z: Tensor, bits: int) -> Tensor:
    """Shift int64 words as if they were unsigned."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)


def _arange(start: int, stop: int, device: torch.device) -> Tensor:
    return torch.arange(start, stop, dtype=torch.int64, device=device)
