"""Builds the job table, which tells the Triton kernel about each tensor and its tiles.

How a tensor is cut into tiles depends on that tensor alone, so its fingerprint does not depend on
the others in the launch.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._tracer.fingerprint.dtypes import element_of
from ranktrace._tracer.fingerprint.encodings import Encoding
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.fingerprint.reference import length_term, signed
from ranktrace._tracer.fingerprint.walk import StridedWalk
from ranktrace._tracer.format.fingerprint import FINGERPRINT

MOST_DIMENSIONS = 5
MOST_JOBS, MOST_TILES = 1024, 8192  # of a launch
# Scratch memory begins with a count of the finished jobs, and then has a part for each tile.
SCRATCH_WORDS, PARTIAL_WORDS = 8, 40
NO_VALUE = -1
RESULT_WORDS = FINGERPRINT.itemsize // 8
WARPS = 8
PLAIN_ROWS = 256  # rows of 32 numbers that the plain path takes at a time

_MOST_TILES_OF_A_JOB = 1024
_LEAST_PLAIN_TILE, _LEAST_TILE = 4 * PLAIN_ROWS, PLAIN_ROWS  # rows
_WALK_FIELDS = 2 * MOST_DIMENSIONS
_PLAIN_ENCODINGS = (Encoding.FLOAT32, Encoding.BFLOAT16, Encoding.FLOAT16)
_UNREAD_ENCODINGS = (Encoding.FLOAT8_E4M3FNUZ, Encoding.FLOAT8_E5M2FNUZ)  # of AMD's GPUs
_LARGEST_DIVIDEND = 2**32 - 1  # the kernel divides in 32 bits


class Field:
    """The rows of the job table, which has one column for each tensor."""

    ADDRESS, FIRST_TILE, ARRIVALS = range(3)  # the kernel counts arrivals, and resets them
    RESULT, VALUE = range(3, 5)  # the words of the slot at which its row and its tiny value begin
    TILES, TILE_ROWS, ROWS, RUN_ROWS, RUN_LENGTH, IS_PLAIN = range(5, 11)
    COUNT, ENCODING, ITEMSIZE, LENGTH_TERM, FIRST_INDEX = range(11, 16)
    INDICES = 16  # in the whole tensor
    OFFSETS = INDICES + _WALK_FIELDS  # in memory


# A tensor's dtype, shape, strides and placement.
Form = tuple[torch.dtype, torch.Size, tuple[int, ...], Placement | None]


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    positions: list[int]  # of its tensors among those given, and of their results
    fields: NDArray[np.int64]  # without addresses
    tiles: int


class KernelPlan(NamedTuple):
    launches: list[KernelLaunch]
    left_out: list[int]  # the positions of tensors that the kernel cannot read


def plan(forms: Sequence[Form], value_offsets: Mapping[int, int]) -> KernelPlan:
    """Divide tensors of these forms among as few launches as the limits of one allow.

    `value_offsets` has the byte of the slot at which each tiny tensor's value goes, by position.
    """
    groups: list[dict[int, tuple[int, ...]]] = []
    left_out = []
    tiles = 0
    for position, form in enumerate(forms):
        job = _job(*form)
        if job is None:
            left_out.append(position)
            continue
        if not groups or len(groups[-1]) == MOST_JOBS or tiles + job[0] > MOST_TILES:
            groups.append({})
            tiles = 0
        value = value_offsets[position] // 8 if position in value_offsets else NO_VALUE
        groups[-1][position] = (0, tiles, 0, position * RESULT_WORDS, value, *job)
        tiles += job[0]
    launches = []
    for group in groups:
        table = np.array(list(group.values()), dtype=np.int64).T.copy()
        launches.append(KernelLaunch(list(group), table, int(table[Field.TILES].sum())))
    return KernelPlan(launches, left_out)


@functools.lru_cache(maxsize=16384)
def _job(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    placement: Placement | None,
) -> tuple[int, ...] | None:
    """Return a tensor's fields from TILES on, or None if the kernel cannot read it."""
    encoding, parts = element_of(dtype)
    indices = whole_indices(placement, shape).split(parts)
    offsets = StridedWalk.over(0, shape, strides).split(parts)
    count, itemsize = math.prod(indices.sizes), dtype.itemsize // parts
    run_length = max(indices.run_length, 1)
    is_one_run, is_dense = run_length >= count, offsets.run_length >= count
    # The rows of the whole that a run reaches into, at most.
    is_aligned = is_one_run or all(stride % 32 == 0 for stride in indices.strides[:-1])
    lead = indices.start % 32 if is_aligned and indices.strides[-1] == 1 else 31
    run_rows = (lead + run_length + 31) // 32
    rows = count // run_length * run_rows
    if (
        encoding in _UNREAD_ENCODINGS
        or max(len(indices.sizes), len(offsets.sizes)) > MOST_DIMENSIONS
        or (max(count, rows) > _LARGEST_DIVIDEND and not (is_one_run and is_dense))
    ):
        return None
    is_plain = is_one_run and is_dense and lead == 0 and encoding in _PLAIN_ENCODINGS
    least = _LEAST_PLAIN_TILE if is_plain else _LEAST_TILE
    tile_rows = max(least, _divide_up(rows, _MOST_TILES_OF_A_JOB * PLAIN_ROWS) * PLAIN_ROWS)
    tiles = max(1, _divide_up(rows, tile_rows))
    return (
        *(tiles, tile_rows, rows, run_rows, run_length, is_plain),
        *(count, encoding, itemsize, signed(length_term(count * itemsize)), indices.start),
        *_walk_fields(indices),
        *_walk_fields(offsets),
    )


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _walk_fields(walk: StridedWalk) -> tuple[int, ...]:
    """Return a walk's outermost stride, its number of further dimensions, and those, innermost
    first.
    """
    inner = list(zip(walk.sizes[:0:-1], walk.strides[:0:-1], strict=True))
    fields = (walk.strides[0], len(inner), *(number for pair in inner for number in pair))
    return fields + (0,) * (_WALK_FIELDS - len(fields))
