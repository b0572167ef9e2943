"""The Triton kernel's path for any dtype, strides, placement and value.

It reads number by number and sums in float64, so it is slower than the path in plain.py.
"""

import triton
import triton.language as tl

from ranktrace._tracer.fingerprint.encodings import Encoding
from ranktrace._tracer.fingerprint.fused.table import Field
from ranktrace._tracer.fingerprint.fused.words import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    THREADS,
    hash_term,
    power_of_two,
    signs_and_rotation,
    times_golden,
)

# Squares of float64 are summed in three classes of size, the outer ones scaled by this power of 2.
SCALE = tl.constexpr(600)
_MIDDLE = tl.constexpr(400)
_ROWS = tl.constexpr(2 * THREADS.value // 32)
_WORDS = tl.constexpr(2 * THREADS.value)

_FLOAT64, _BOOL = tl.constexpr(int(Encoding.FLOAT64)), tl.constexpr(int(Encoding.BOOL))
_INT8, _INT64 = tl.constexpr(int(Encoding.INT8)), tl.constexpr(int(Encoding.INT64))
_E4M3 = tl.constexpr(int(Encoding.FLOAT8_E4M3FN))
_E5M2 = tl.constexpr(int(Encoding.FLOAT8_E5M2))
_E8M0 = tl.constexpr(int(Encoding.FLOAT8_E8M0FNU))
_ADDRESS, _COUNT = tl.constexpr(Field.ADDRESS), tl.constexpr(Field.COUNT)
_ENCODING, _ITEMSIZE = tl.constexpr(Field.ENCODING), tl.constexpr(Field.ITEMSIZE)
_ROW_COUNT, _RUN_ROWS = tl.constexpr(Field.ROWS), tl.constexpr(Field.RUN_ROWS)
_RUN_LENGTH, _FIRST_INDEX = tl.constexpr(Field.RUN_LENGTH), tl.constexpr(Field.FIRST_INDEX)
_INDICES, _OFFSETS = tl.constexpr(Field.INDICES), tl.constexpr(Field.OFFSETS)


@triton.jit
def hash_words(job, jobs, begin, end):
    """Hash the 64-bit words that hold the numbers from 32 times `begin` to 32 times `end`."""
    count, itemsize = tl.load(job + _COUNT * jobs), tl.load(job + _ITEMSIZE * jobs)
    first, stop = begin * 4 * itemsize, tl.minimum(end * 4 * itemsize, (count * itemsize + 7) >> 3)
    digest = tl.zeros((_WORDS,), tl.uint64)
    while first < stop:
        number = first + tl.arange(0, _WORDS)
        word = read_words(job, jobs, number, number < stop)
        digest += tl.where(number < stop, hash_term(word, times_golden(number + 1)), 0)
        first += _WORDS
    return tl.sum(digest)


@triton.jit
def read_words(job, jobs, number, exists):
    """The 64-bit words with these numbers, of a tensor's row-major bytes and then zeros."""
    count, itemsize = tl.load(job + _COUNT * jobs), tl.load(job + _ITEMSIZE * jobs)
    per_word = 8 // itemsize.to(tl.int32)
    word = tl.zeros(number.shape, tl.uint64)
    for part in range(per_word):
        position = number * per_word + part
        bits = _read(job, jobs, position, exists & (position < count))
        word |= bits << (8 * itemsize * part).to(tl.uint64)
    return word


@triton.jit
def summarise(job, jobs, begin, end):
    """Sums of small, middling and large squares, largest magnitude, non-finite count and sketch.

    The tensor is a series of runs of consecutive indices, and each has RUN_ROWS of the job's rows.
    Each bucket fetches its number from every row: scattering would add in no fixed order.
    """
    run_rows, run_length = tl.load(job + _RUN_ROWS * jobs), tl.load(job + _RUN_LENGTH * jobs)
    encoding, first_index = tl.load(job + _ENCODING * jobs), tl.load(job + _FIRST_INDEX * jobs)
    has_runs = run_rows < tl.load(job + _ROW_COUNT * jobs)
    zero = tl.zeros((32, _ROWS), tl.float64)
    small, middle, large, largest, sketch = zero, zero, zero, zero, zero
    nonfinite = tl.zeros((32, _ROWS), tl.int32)
    bucket = tl.arange(0, 32).to(tl.uint32)[:, None]
    while begin < end:
        number = begin + tl.arange(0, _ROWS)[None, :]
        run = tl.zeros((1, _ROWS), tl.int64)
        if has_runs:
            run = (number.to(tl.uint32) // run_rows.to(tl.uint32)).to(tl.int64)
        start = first_index + _walk(job + _INDICES * jobs, jobs, run * run_length)
        row = (start >> 5) + (number - run * run_rows)
        signs, rotation = signs_and_rotation(times_golden(row + 1))
        lane = (bucket - rotation) & 31
        within = row * 32 - start + lane.to(tl.int64)
        exists = (number < end) & (within >= 0) & (within < run_length)
        x = _decode(_read(job, jobs, run * run_length + within, exists), encoding, job, jobs)
        x = tl.where(exists, x, zero)  # in E8M0, no bits stand for zero

        is_finite = ((x.to(tl.int64, bitcast=True) >> 52) & 0x7FF) != 0x7FF
        nonfinite += tl.where(is_finite, 0, 1)
        x = tl.where(is_finite, x, zero)
        sketch += tl.where(((signs >> lane) & 1) != 0, -x, x)
        size = tl.abs(x)
        largest = tl.maximum(largest, size)
        if encoding == _FLOAT64:
            raised = tl.where(size < power_of_two(-_MIDDLE), size, zero)
            lowered = tl.where(size > power_of_two(_MIDDLE), size, zero)
            size = size - raised - lowered
            raised, lowered = raised * power_of_two(SCALE), lowered * power_of_two(-SCALE)
            small, large = small + raised * raised, large + lowered * lowered
        middle += size * size
        begin += _ROWS
    count = tl.sum(nonfinite).to(tl.int64)
    return tl.sum(small), tl.sum(middle), tl.sum(large), tl.max(largest), count, tl.sum(sketch, 1)


@triton.jit
def _walk(fields, jobs, position):
    """Do what `StridedWalk.at` does, for a walk that starts at 0."""
    total = tl.zeros_like(position)
    for dimension in range(tl.load(fields + jobs).to(tl.int32)):
        size = tl.load(fields + (2 + 2 * dimension) * jobs)
        outer = (position.to(tl.uint32) // size.to(tl.uint32)).to(tl.int64)
        total += (position - outer * size) * tl.load(fields + (3 + 2 * dimension) * jobs)
        position = outer
    return total + position * tl.load(fields)


@triton.jit
def _read(job, jobs, position, exists):
    """The bits of the numbers at these places in row-major order, or zeros."""
    address, itemsize = tl.load(job + _ADDRESS * jobs), tl.load(job + _ITEMSIZE * jobs)
    offset = _walk(job + _OFFSETS * jobs, jobs, position)
    if itemsize == 4:
        bits = tl.load(address.to(tl.pointer_type(tl.uint32)) + offset, exists, 0).to(tl.uint64)
    elif itemsize == 2:
        bits = tl.load(address.to(tl.pointer_type(tl.uint16)) + offset, exists, 0).to(tl.uint64)
    elif itemsize == 8:
        bits = tl.load(address.to(tl.pointer_type(tl.uint64)) + offset, exists, 0)
    else:
        bits = tl.load(address.to(tl.pointer_type(tl.uint8)) + offset, exists, 0).to(tl.uint64)
    return bits


@triton.jit
def _decode(bits, encoding, job, jobs):
    if encoding == FLOAT32:
        x = bits.to(tl.uint32).to(tl.float32, bitcast=True).to(tl.float64)
    elif encoding == BFLOAT16:
        x = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(tl.float64)
    elif encoding == FLOAT16:
        x = _float16(bits)
    elif encoding == _E5M2:  # the upper half of a float16
        x = _float16(bits << 8)
    elif encoding == _E4M3:  # as a float16, its exponent is too small by 8
        magnitude = tl.where((bits & 0x7F) == 0x7F, 0x7FFF, (bits & 0x7F) << 7)
        x = _float16(((bits & 0x80) << 8) | magnitude) * 256
    elif encoding == _E8M0:  # an exponent alone
        exponent = tl.where(bits == 0xFF, 0x7FF, bits + (1023 - 127))
        x = (exponent << 52).to(tl.float64, bitcast=True)
    elif encoding == _FLOAT64:
        x = bits.to(tl.float64, bitcast=True)
    elif (encoding <= _INT64) | (encoding == _INT8):
        unused = 64 - 8 * tl.load(job + _ITEMSIZE * jobs)
        x = ((bits.to(tl.int64, bitcast=True) << unused) >> unused).to(tl.float64)
    elif encoding == _BOOL:
        x = tl.where(bits != 0, 1, 0).to(tl.float64)
    else:
        x = bits.to(tl.float64)
    return x


@triton.jit
def _float16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(tl.float64)
