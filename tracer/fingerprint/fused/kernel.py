"""The Triton kernel that fingerprints all tensors of a job table in one launch.

Each program handles one tile of one tensor and stores a partial result. The last program of a
tensor to finish adds those up, in a fixed order, so that results are deterministic. It writes the
fingerprint straight to the host, into a slot of the ring. The last of those sets the arrival word.
"""

import triton
import triton.language as tl

from ranktrace._tracer.fingerprint.encodings import Encoding
from ranktrace._tracer.fingerprint.fused import general, plain, table
from ranktrace._tracer.fingerprint.fused.general import SCALE
from ranktrace._tracer.fingerprint.fused.plain import BLOCK_ROWS
from ranktrace._tracer.fingerprint.fused.table import Field
from ranktrace._tracer.fingerprint.fused.words import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    THREADS,
    power_of_two,
)
from ranktrace._tracer.format.schema import TINY_BYTES

_MOST_JOBS, _PARTIAL_WORDS = tl.constexpr(table.MOST_JOBS), tl.constexpr(table.PARTIAL_WORDS)
_SCRATCH_WORDS, _TINY_WORDS = tl.constexpr(table.SCRATCH_WORDS), tl.constexpr(TINY_BYTES // 8)
_VALUE, _NO_VALUE = tl.constexpr(Field.VALUE), tl.constexpr(table.NO_VALUE)
_ADDRESS, _RESULT = tl.constexpr(Field.ADDRESS), tl.constexpr(Field.RESULT)
_FIRST_TILE, _ARRIVALS = tl.constexpr(Field.FIRST_TILE), tl.constexpr(Field.ARRIVALS)
_TILES, _TILE_ROWS = tl.constexpr(Field.TILES), tl.constexpr(Field.TILE_ROWS)
_ROWS, _IS_PLAIN = tl.constexpr(Field.ROWS), tl.constexpr(Field.IS_PLAIN)
_COUNT, _ENCODING = tl.constexpr(Field.COUNT), tl.constexpr(Field.ENCODING)
_LENGTH_TERM, _FIRST_INDEX = tl.constexpr(Field.LENGTH_TERM), tl.constexpr(Field.FIRST_INDEX)
# The words of a tile's partial result that follow its sketch.
_HASH, _NONFINITE, _SMALL, _MIDDLE, _LARGE, _LARGEST = map(tl.constexpr, range(32, 38))
_ORDINARY = tl.constexpr(48)  # float32 can sum the squares of numbers within this power of 2
_OPAQUE, _NAN_BITS = tl.constexpr(int(Encoding.OPAQUE)), tl.constexpr(0x7FF8 << 48)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Triton has no store with release semantics, and an atomic on host memory may need more of the bus.
# One thread alone stores, since a late store by another could land after the slot has been reused.
_STORE_RELEASE = tl.constexpr(
    """{
    .reg .pred is_first;
    mov.u32 $0, %tid.x;
    setp.eq.u32 is_first, $0, 0;
    @is_first st.release.sys.global.b64 [$1], 1;
    }"""
)


@triton.jit(do_not_specialize=["jobs", "slot_start", "is_last_launch"])
def fingerprint_tiles(fields, jobs, scratch, ring, slot_start, is_last_launch):
    """`fields` and `scratch` are int64 on the device, and `ring` is bytes of pinned host memory."""
    partials = scratch + _SCRATCH_WORDS
    tile = tl.program_id(0)
    each = tl.arange(0, _MOST_JOBS)
    first_tiles = tl.load(fields + _FIRST_TILE * jobs + each, each < jobs, tile + 1)
    job = fields + (tl.sum(tl.where(first_tiles <= tile, 1, 0)) - 1)
    first_tile, tiles = tl.load(job + _FIRST_TILE * jobs), tl.load(job + _TILES * jobs)
    tile_rows = tl.load(job + _TILE_ROWS * jobs)
    begin = (tile - first_tile) * tile_rows
    end = tl.minimum(begin + tile_rows, tl.load(job + _ROWS * jobs))
    _summarise(job, jobs, begin, end, partials + tile * _PARTIAL_WORDS)

    tl.debug_barrier()  # every thread's stores precede the one thread's release
    if tl.atomic_add(job + _ARRIVALS * jobs, 1, sem="acq_rel", scope="gpu") == tiles - 1:
        slot = (ring + slot_start).to(tl.pointer_type(tl.int64))
        result = slot + tl.load(job + _RESULT * jobs)
        length_term = tl.load(job + _LENGTH_TERM * jobs)
        is_opaque = tl.load(job + _ENCODING * jobs) == _OPAQUE
        own_partials = partials + first_tile * _PARTIAL_WORDS
        _combine(own_partials, tiles.to(tl.int32), length_term, is_opaque, result)
        value = tl.load(job + _VALUE * jobs)
        if value != _NO_VALUE:
            number = tl.arange(0, _TINY_WORDS).to(tl.int64)
            words = general.read_words(job, jobs, number, number < _TINY_WORDS)
            tl.store(slot + value + number, words.to(tl.int64, bitcast=True))
        tl.store(job + _ARRIVALS * jobs, 0)

        tl.debug_barrier()
        if tl.atomic_add(scratch, 1, sem="acq_rel", scope="sys") == jobs - 1:
            tl.store(scratch, 0)
            if is_last_launch != 0:
                set_arrival_word(slot - 1)


@triton.jit
def set_arrival_word(word):
    """Store a 1 that the host sees only after all that the jobs have stored."""
    if _IS_INTERPRETED:
        tl.store(word, 1)
    else:
        tl.inline_asm_elementwise(_STORE_RELEASE, "=r,l", [word], tl.int32, is_pure=False, pack=1)


@triton.jit
def _summarise(job, jobs, begin, end, partial):
    address, encoding = tl.load(job + _ADDRESS * jobs), tl.load(job + _ENCODING * jobs)
    first_row = tl.load(job + _FIRST_INDEX * jobs) >> 5
    whole_rows = tl.minimum(end, tl.load(job + _COUNT * jobs) >> 5)
    stop = begin + (whole_rows - begin) // BLOCK_ROWS * BLOCK_ROWS
    zero = tl.zeros((), tl.float64)
    digest, nonfinite = tl.zeros((), tl.uint64), tl.zeros((), tl.int64)
    small, middle, large, largest, sketch = zero, zero, zero, zero, tl.zeros((32,), tl.float64)

    if (tl.load(job + _IS_PLAIN * jobs) != 0) & ((address & 15) == 0) & (begin < stop):
        if encoding == FLOAT32:
            digest, middle, largest, sketch = plain.summarise(
                address, first_row, begin, stop, FLOAT32
            )
        elif encoding == BFLOAT16:
            digest, middle, largest, sketch = plain.summarise(
                address, first_row, begin, stop, BFLOAT16
            )
        else:
            digest, middle, largest, sketch = plain.summarise(
                address, first_row, begin, stop, FLOAT16
            )
        is_tiny = (largest < power_of_two(-_ORDINARY)) & (largest > zero)
        if (middle < power_of_two(2 * _ORDINARY)) & ~is_tiny:  # false for NaN
            begin = stop
        else:
            digest, middle, largest = tl.zeros((), tl.uint64), zero, zero
            sketch = tl.zeros((32,), tl.float64)

    if begin < end:
        digest += general.hash_words(job, jobs, begin, end)
        small, squares, large, peak, nonfinite, more = general.summarise(job, jobs, begin, end)
        middle, largest, sketch = middle + squares, tl.maximum(largest, peak), sketch + more

    reals = partial.to(tl.pointer_type(tl.float64))
    tl.store(reals + tl.arange(0, 32), sketch)
    tl.store(partial + _HASH, digest.to(tl.int64, bitcast=True))
    tl.store(partial + _NONFINITE, nonfinite)
    tl.store(reals + _SMALL, small)
    tl.store(reals + _MIDDLE, middle)
    tl.store(reals + _LARGE, large)
    tl.store(reals + _LARGEST, largest)


@triton.jit
def _combine(partials, tiles, length_term, is_opaque, result):
    """Other multiprocessors wrote the partial results, so they are read past this one's cache."""
    reals = partials.to(tl.pointer_type(tl.float64))
    digest, nonfinite = tl.zeros((THREADS,), tl.int64), tl.zeros((THREADS,), tl.int64)
    zero = tl.zeros((THREADS,), tl.float64)
    small, middle, large, largest = zero, zero, zero, zero
    for first in range(0, tiles, THREADS):
        tile = first + tl.arange(0, THREADS)
        at, exists = tile * _PARTIAL_WORDS, tile < tiles
        digest += tl.load(partials + at + _HASH, exists, 0, cache_modifier=".cg")
        nonfinite += tl.load(partials + at + _NONFINITE, exists, 0, cache_modifier=".cg")
        small += tl.load(reals + at + _SMALL, exists, 0, cache_modifier=".cg")
        middle += tl.load(reals + at + _MIDDLE, exists, 0, cache_modifier=".cg")
        large += tl.load(reals + at + _LARGE, exists, 0, cache_modifier=".cg")
        peak = tl.load(reals + at + _LARGEST, exists, 0, cache_modifier=".cg")
        largest = tl.maximum(largest, peak)
    bucket = tl.arange(0, 32)
    sketches = tl.zeros((THREADS // 2, 32), tl.float64)
    for first in range(0, tiles, THREADS // 2):
        each = first + tl.arange(0, THREADS // 2)[:, None]
        source = reals + each * _PARTIAL_WORDS + bucket[None, :]
        sketches += tl.load(source, each < tiles, 0, cache_modifier=".cg")

    fields = result.to(tl.pointer_type(tl.float64))
    tl.store(result, tl.sum(digest) + length_term)
    nan = tl.full((), _NAN_BITS, tl.int64).to(tl.float64, bitcast=True)  # packed bits have no size
    norm = _norm(tl.sum(small), tl.sum(middle), tl.sum(large))
    tl.store(fields + 1, tl.where(is_opaque, nan, norm))
    tl.store(fields + 2, tl.where(is_opaque, nan, tl.max(largest)))
    tl.store(result + 3, tl.sum(nonfinite))
    sketch = tl.where(is_opaque, nan, tl.sum(sketches, 0)).to(tl.float32)
    tl.store((result + 4).to(tl.pointer_type(tl.float32)) + bucket, sketch)


@triton.jit
def _norm(small, middle, large):
    down = power_of_two(-SCALE)
    if large > 0:
        norm = tl.sqrt(large + middle * down * down) * power_of_two(SCALE)
    elif middle > 0:
        norm = tl.sqrt(middle + small * down * down)
    else:
        norm = tl.sqrt(small) * down
    return norm
