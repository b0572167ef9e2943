"""The Triton kernel's fast path, for aligned, contiguous float32, bfloat16 or float16.

Eight threads share a row, and each reads four numbers with one load. A row's rotation by a multiple
of four is done by which thread reads what. The rest of it moves a number by up to three buckets,
so a thread has seven sums. Threads exchange nothing until the tile ends.
"""

import triton
import triton.language as tl

from ranktrace._tracer.fingerprint.fused import table
from ranktrace._tracer.fingerprint.fused.words import (
    BFLOAT16,
    FLOAT32,
    THREADS,
    hash_term,
    signs_and_rotation,
    times_golden,
)

BLOCK_ROWS = tl.constexpr(table.PLAIN_ROWS)


@triton.jit
def summarise(address, first_row, begin, end, encoding: tl.constexpr):
    """Hash, sum of squares, largest magnitude and sketch of the rows from `begin` to `end`.

    Sums are in float32 and take no care of NaN or Inf, so the caller checks that they can be used.
    """
    words: tl.constexpr = 2 if encoding == FLOAT32 else 1  # in four numbers
    at_once: tl.constexpr = THREADS // 8  # rows
    loads: tl.constexpr = BLOCK_ROWS // at_once // words  # in flight: 64 bytes for each thread
    thread = tl.arange(0, THREADS)
    own_quad = (thread & 7).to(tl.uint32)
    row = begin + (thread >> 3)
    memory = address.to(tl.pointer_type(tl.uint64)) + row * (8 * words)
    golden_row, golden_word = times_golden(first_row + row + 1), times_golden(row * (8 * words) + 1)
    golden = times_golden(tl.full((), 1, tl.uint64))

    digest = tl.zeros((THREADS,), tl.uint64)
    zero = tl.zeros((THREADS,), tl.float32)
    squares, largest = zero, zero
    s0, s1, s2, s3, s4, s5, s6 = zero, zero, zero, zero, zero, zero, zero
    for _ in range(((end - begin) // (at_once * loads)).to(tl.int32)):
        fresh_squares = zero
        for load in tl.static_range(loads):
            signs, rotation = signs_and_rotation(golden_row + golden * (load * at_once))
            quad = (own_quad - (rotation >> 2)) & 7
            source = memory + load * at_once * 8 * words + quad * words
            ordinal = golden_word + golden * (load * at_once * 8 * words)
            ordinal += quad.to(tl.uint64) * (golden * words)
            if encoding == FLOAT32:
                pair = tl.multiple_of(source[:, None] + tl.arange(0, 2)[None, :], (16, 16))
                first, second = tl.split(tl.load(pair))
                digest += hash_term(first, ordinal) + hash_term(second, ordinal + golden)
                x0, x1 = _float32(first), _float32(first >> 32)
                x2, x3 = _float32(second), _float32(second >> 32)
            else:
                word = tl.load(source)
                digest += hash_term(word, ordinal)
                x0, x1 = _halves(word.to(tl.uint32), encoding)
                x2, x3 = _halves((word >> 32).to(tl.uint32), encoding)
            fresh_squares = fresh_squares + x0 * x0 + x1 * x1 + x2 * x2 + x3 * x3
            largest = tl.maximum(largest, tl.maximum(tl.abs(x0), tl.abs(x1)))
            largest = tl.maximum(largest, tl.maximum(tl.abs(x2), tl.abs(x3)))

            signs = signs >> (quad * 4)
            x0, x1 = _signed(x0, signs << 31), _signed(x1, signs << 30)
            x2, x3 = _signed(x2, signs << 29), _signed(x3, signs << 28)
            by_one = (rotation & 1) != 0
            y0, y1 = tl.where(by_one, 0.0, x0), tl.where(by_one, x0, x1)
            y2, y3 = tl.where(by_one, x1, x2), tl.where(by_one, x2, x3)
            y4 = tl.where(by_one, x3, 0.0)
            # Multiplying by 0 or 1 is a choice too, and spares the busier integer units.
            moved = tl.where((rotation & 2) != 0, 1.0, 0.0)
            kept = 1.0 - moved
            s0, s1 = s0 + kept * y0, s1 + kept * y1
            s2 = s2 + kept * y2 + moved * y0
            s3 = s3 + kept * y3 + moved * y1
            s4 = s4 + kept * y4 + moved * y2
            s5, s6 = s5 + moved * y3, s6 + moved * y4
        squares += fresh_squares
        memory += loads * at_once * 8 * words
        golden_row += golden * (loads * at_once)
        golden_word += golden * (loads * at_once * 8 * words)

    evens = tl.join(tl.join(s0, s4), tl.join(s2, s6))
    odds = tl.join(tl.join(s1, s5), tl.join(s3, zero))
    sums = tl.sum(tl.reshape(tl.join(evens, odds), (at_once, 64)), 0).to(tl.float64)
    place = tl.arange(0, 64)
    bucket = (4 * (place >> 3) + (place & 7)) & 31
    sketch = tl.sum(tl.where(bucket[:, None] == tl.arange(0, 32)[None, :], sums[:, None], 0.0), 0)
    return tl.sum(digest), tl.sum(squares).to(tl.float64), tl.max(largest).to(tl.float64), sketch


@triton.jit
def _float32(bits):
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _halves(bits, encoding: tl.constexpr):
    if encoding == BFLOAT16:
        low, high = _float32(bits << 16), _float32((bits >> 16) << 16)
    else:
        low = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (bits >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _signed(x, top_bit):
    return _float32(x.to(tl.uint32, bitcast=True) ^ ((top_bit >> 31) << 31))
