"""Compares a tensor element by element, if both sides kept its values.

They did if it is tiny, or if the runs were recorded with `--keep`.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ranktrace._analyzer.compare.tolerance import SIGNIFICANT_BITS
from ranktrace._analyzer.compare.unsharded import TensorShard, UnshardedTensor
from ranktrace._analyzer.diff.sections import DifferingElement, ElementwiseDiff
from ranktrace._analyzer.trace import resource_limits
from ranktrace._analyzer.trace.kept_tensors import load_verified
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._tracer.format.dtypes import as_numbers, storage_dtype
from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.tensor import shard_view
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose

_MAX_LISTED_ELEMENTS = 5
# Elements that are widened to float64 at a time, which bounds the memory for a large tensor.
_CHUNK = 1 << 22


class _ElementGap(NamedTuple):
    size: float
    position: int  # in the flattened tensor
    ours: float
    theirs: float


class _Scan(NamedTuple):
    differing: int
    distance: float
    largest: list[_ElementGap]


def compare_elements(ours: UnshardedTensor, theirs: UnshardedTensor) -> ElementwiseDiff | None:
    """Return exact figures for two tensors, or None if the values of either are not at hand."""
    if ours.shape != theirs.shape or not _holds_numbers(ours) or not _holds_numbers(theirs):
        return None
    try:
        our_values = _load(ours)
        if our_values is None:
            return None
        their_values = _load(theirs)
        if their_values is None:
            return None
    except Unreadable as error:
        ours.first_shard.rank.damaged_tensors.add(str(error))
        return None

    scan = _scan(our_values, ours.dtype, their_values, theirs.dtype)
    largest = []
    for gap in scan.largest:
        place = tuple(map(int, np.unravel_index(gap.position, ours.shape)))
        largest.append(DifferingElement(place, gap.ours, gap.theirs))

    bit = bit_field = None
    if scan.differing == 1 and _can_show_a_flip(ours, theirs):
        position = scan.largest[0].position
        flipped = int(_bits(our_values)[position] ^ _bits(their_values)[position])
        if flipped.bit_count() == 1:
            bit = flipped.bit_length() - 1
            bit_field = _field_of_bit(bit, ours.dtype, 8 * our_values.itemsize)
    return ElementwiseDiff(scan.differing, our_values.size, scan.distance, largest, bit, bit_field)


def _scan(ours: np.ndarray, our_dtype: str, theirs: np.ndarray, their_dtype: str) -> _Scan:
    """Compare two flat tensors in their stored form, chunk by chunk."""
    differing = 0
    gap_squares = our_squares = their_squares = 0.0
    largest: list[_ElementGap] = []
    for start in range(0, ours.size, _CHUNK):
        our_chunk, their_chunk = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        x = as_numbers(our_chunk, our_dtype).astype("f8")
        y = as_numbers(their_chunk, their_dtype).astype("f8")
        differs = _bits(our_chunk) != _bits(their_chunk) if our_dtype == their_dtype else x != y
        with np.errstate(all="ignore"):
            gaps = np.where(differs, np.abs(x - y), 0)
            gap_squares += float(gaps @ gaps)
            our_squares += float(np.square(x[np.isfinite(x)]).sum())
            their_squares += float(np.square(y[np.isfinite(y)]).sum())
        positions = np.flatnonzero(differs)
        differing += len(positions)
        sizes = np.nan_to_num(gaps[positions], nan=np.inf)
        for index in np.argsort(-sizes, kind="stable")[:_MAX_LISTED_ELEMENTS]:
            at = int(positions[index])
            largest.append(_ElementGap(sizes[index], start + at, float(x[at]), float(y[at])))
    largest.sort(key=lambda gap: -gap.size)
    distance = math.sqrt(gap_squares / (max(our_squares, their_squares) or 1))
    return _Scan(differing, distance, largest[:_MAX_LISTED_ELEMENTS])


def _holds_numbers(tensor: UnshardedTensor) -> bool:
    return tensor.dtype in SIGNIFICANT_BITS or tensor.dtype.startswith(("int", "uint", "bool"))


def _can_show_a_flip(ours: UnshardedTensor, theirs: UnshardedTensor) -> bool:
    """Whether one differing bit means anything. Two labels or loss scales differ so by chance."""
    is_same_float = ours.dtype == theirs.dtype and ours.dtype in SIGNIFICANT_BITS
    belongs_to_a_model = bool(ours.first_shard.reading.owner)
    return is_same_float and (math.prod(ours.shape) > 1 or belongs_to_a_model)


def _bits(stored: np.ndarray) -> np.ndarray:
    return stored.view(f"u{stored.itemsize}")


def _field_of_bit(bit: int, dtype: str, width: int) -> str:
    if bit == width - 1:
        return "sign"
    stored_mantissa_bits = SIGNIFICANT_BITS[dtype] - 1  # the leading one is implicit
    return "mantissa" if bit < stored_mantissa_bits else "exponent"


def _load(tensor: UnshardedTensor) -> np.ndarray | None:
    """Return a tensor's values, flat and in their stored form, if all its shards were kept."""
    whole: np.ndarray | None = None
    for shard in tensor.shards:
        values = _load_shard(shard)
        if values is None:
            return None
        if len(tensor.shards) == 1:
            return values.reshape(-1)
        if whole is None:
            whole = np.empty(tensor.shape, values.dtype)
        target = shard_view(whole, shard.tensor.layout)
        if target is None:
            return None
        target[...] = values.reshape(target.shape)
    return None if whole is None else whole.reshape(-1)


def _load_shard(shard: TensorShard) -> np.ndarray | None:
    tensor = shard.tensor
    if tensor.tiny is not None:
        dtype = storage_dtype(tensor.layout["dtype"])
        return np.frombuffer(tensor.tiny, dtype, math.prod(shard.shape)).reshape(shard.shape)
    wanted = (shard.event.seq, shard.reading.role, shard.reading.owner, tensor.name)
    for file, entry in _kept_entries(shard.rank, shard.event.step):
        if (entry["event"], entry["role"], entry["owner"], entry["name"]) != wanted:
            continue
        if "dataset" not in entry:
            return None
        resource_limits.extend_budget(tensor_bytes=file.path.stat().st_size)
        return load_verified(shard.rank, file, entry, tensor.hash)
    return None


def _kept_entries(rank: Rank, step: int) -> Iterator[tuple[TensorFile, Any]]:
    """Yield the index entries of a rank's kept tensors, those of the files nearest a step first.

    Files go by the recorder's own count of steps. In each, later entries replace earlier ones.
    """
    files = [file for file in tensor_files_of(rank) if file.purpose == TensorFilePurpose.KEPT]
    for file in sorted(files, key=lambda file: abs(file.step - step)):
        for entry in reversed(file.read_index()["tensors"]):
            yield file, entry
