"""The fingerprint's arithmetic on 64-bit words in Triton, and constants of the kernel's parts."""

import triton
import triton.language as tl

from ranktrace._tracer.fingerprint import reference
from ranktrace._tracer.fingerprint.encodings import Encoding
from ranktrace._tracer.fingerprint.fused import table

GOLDEN = tl.constexpr(reference.GOLDEN)
_HASH_SALT = tl.constexpr(reference.HASH_SALT)
_SPLITMIX_FIRST = tl.constexpr(reference.SPLITMIX_FIRST)
_SPLITMIX_SECOND = tl.constexpr(reference.SPLITMIX_SECOND)

THREADS = tl.constexpr(32 * table.WARPS)
FLOAT32 = tl.constexpr(int(Encoding.FLOAT32))
BFLOAT16 = tl.constexpr(int(Encoding.BFLOAT16))
FLOAT16 = tl.constexpr(int(Encoding.FLOAT16))


@triton.jit
def times_golden(z):
    return z.to(tl.uint64) * tl.full((), GOLDEN, tl.uint64)


@triton.jit
def hash_term(word, golden_ordinal):
    """Return a word's term of the hash. `golden_ordinal` is `times_golden` of its number from 1."""
    return _scramble(_scramble(word ^ golden_ordinal) ^ tl.full((), _HASH_SALT, tl.uint64))


@triton.jit
def signs_and_rotation(golden_ordinal):
    """Return a row's 32 sign bits and bucket rotation, from `times_golden` of its ordinal."""
    z = golden_ordinal
    z = (z ^ (z >> 30)) * tl.full((), _SPLITMIX_FIRST, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), _SPLITMIX_SECOND, tl.uint64)
    return (z ^ (z >> 31)).to(tl.uint32), (z >> 59).to(tl.uint32)


@triton.jit
def power_of_two(exponent: tl.constexpr):
    """Return a power of two in float64. A literal would be rounded to float32."""
    return tl.full((), (1023 + exponent) << 52, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _scramble(z):
    low, high = z.to(tl.uint32).to(tl.uint64), z >> 32
    return low * high + ((low << 32) | high)
