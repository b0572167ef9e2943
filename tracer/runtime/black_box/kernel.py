"""The Triton kernel that copies weights to the host, but only after a non-finite reading.

It is one program. In a healthy step that reads one word of each fingerprint and returns. The copy
is made once in a process.
"""

import triton
import triton.language as tl

from ranktrace._tracer.fingerprint.fused.kernel import set_arrival_word
from ranktrace._tracer.format.fingerprint import FINGERPRINT

_ROW_WORDS = tl.constexpr(FINGERPRINT.itemsize // 8)
_NONFINITE_WORD = tl.constexpr(3)
_ROWS_AT_ONCE = tl.constexpr(1024)
_WORDS_AT_ONCE = tl.constexpr(8192)


@triton.jit(do_not_specialize=["start", "row_count"])
def copy_if_non_finite(ring, start, row_count, table):
    """Copy if a fingerprint counts a NaN or Inf. They begin at the byte `start` of `ring`.

    `table` is int64: a word that is set once the copy is complete, the number of tensors, and for
    each a source address, a target address and a number of words.
    """
    rows = (ring + start).to(tl.pointer_type(tl.int64))
    counts = tl.zeros((_ROWS_AT_ONCE,), tl.int64)
    for first_row in range(0, row_count, _ROWS_AT_ONCE):
        row = first_row + tl.arange(0, _ROWS_AT_ONCE)
        words = rows + row * _ROW_WORDS + _NONFINITE_WORD
        counts += tl.load(words, row < row_count, 0, volatile=True)
    if tl.sum(counts) != 0:  # noqa: SIM102 (`and` would read the table in every step)
        if tl.load(table, volatile=True) == 0:
            for number in range(tl.load(table + 1)):
                _copy(table + 2 + 3 * number)
            tl.debug_barrier()  # every thread's stores precede the one thread's release
            set_arrival_word(table)


@triton.jit
def _copy(entry):
    source = tl.load(entry).to(tl.pointer_type(tl.int64))
    target = tl.load(entry + 1).to(tl.pointer_type(tl.int64))
    length = tl.load(entry + 2)
    for first in range(0, length, _WORDS_AT_ONCE):
        word = first + tl.arange(0, _WORDS_AT_ONCE)
        tl.store(target + word, tl.load(source + word, word < length), word < length)
