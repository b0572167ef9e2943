"""Exact figures, where both sides kept the whole tensor or it is tiny."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ranktrace._analyzer.compare.unsharded import Piece, Whole
from ranktrace._analyzer.diff.runs.precision import BITS
from ranktrace._analyzer.diff.sections import DifferingElement, ElementwiseDiff
from ranktrace._analyzer.trace import resource_limits
from ranktrace._analyzer.trace.kept_tensors import load_verified
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._tracer.format.dtypes import as_numbers, storage_dtype
from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.tensor import shard_view
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose

_MOST_ELEMENTS = 5
_CHUNK = 1 << 22  # elements that are widened to float64 at a time


def exact_figures(ours: Whole, theirs: Whole) -> ElementwiseDiff | None:
    if ours.shape != theirs.shape or not (_has_numbers(ours) and _has_numbers(theirs)):
        return None
    try:
        if (a := _load(ours)) is None or (b := _load(theirs)) is None:
            return None
    except Unreadable as error:
        ours.pieces[0].rank.damaged_tensors.add(str(error))
        return None
    differing, squares, largest = 0, np.zeros(3), []
    for start in range(0, a.size, _CHUNK):
        raw = a[start : start + _CHUNK], b[start : start + _CHUNK]
        x, y = (
            as_numbers(r, w.dtype).astype("f8") for r, w in zip(raw, (ours, theirs), strict=True)
        )
        differs = _bits(raw[0]) != _bits(raw[1]) if ours.dtype == theirs.dtype else x != y
        with np.errstate(all="ignore"):
            apart = np.where(differs, np.abs(x - y), 0)
            squares += [apart @ apart, *(np.square(v[np.isfinite(v)]).sum() for v in (x, y))]
        at = np.flatnonzero(differs)
        sizes = np.nan_to_num(apart[at], nan=np.inf)
        differing += len(at)
        for index in np.argsort(-sizes, kind="stable")[:_MOST_ELEMENTS]:
            largest.append((sizes[index], start + int(at[index]), x[at[index]], y[at[index]]))
    largest.sort(key=lambda each: -each[0])
    elements = [
        DifferingElement(tuple(map(int, np.unravel_index(index, ours.shape))), float(x), float(y))
        for _, index, x, y in largest[:_MOST_ELEMENTS]
    ]
    distance = math.sqrt(squares[0] / (max(squares[1:]) or 1))
    # Two labels, or two loss scales, differ in one bit by chance.
    is_one = (
        differing == 1
        and (a.size > 1 or _is_of_a_model(ours))
        and ours.dtype == theirs.dtype
        and ours.dtype in BITS
    )
    flipped = int(_bits(a)[largest[0][1]] ^ _bits(b)[largest[0][1]]) if is_one else 0
    bit = flipped.bit_length() - 1 if flipped.bit_count() == 1 else None
    part = None if bit is None else _part_of(bit, ours.dtype, 8 * a.itemsize)
    return ElementwiseDiff(differing, a.size, distance, elements, bit, part)


def _has_numbers(whole: Whole) -> bool:
    return whole.dtype in BITS or whole.dtype.startswith(("int", "uint", "bool"))


def _is_of_a_model(whole: Whole) -> bool:
    return bool(whole.pieces[0].reading.owner)


def _bits(stored: np.ndarray) -> np.ndarray:
    return stored.view(f"u{stored.itemsize}")


def _part_of(bit: int, dtype: str, width: int) -> str:
    return "sign" if bit == width - 1 else "mantissa" if bit < BITS[dtype] - 1 else "exponent"


def _load(whole: Whole) -> np.ndarray | None:
    """Flattened, as it is stored."""
    entire: np.ndarray | None = None
    for piece in whole.pieces:
        if (values := _load_piece(piece)) is None:
            return None
        if len(whole.pieces) == 1:
            return values.reshape(-1)
        entire = np.empty(whole.shape, values.dtype) if entire is None else entire
        if (place := shard_view(entire, piece.tensor.layout)) is None:
            return None
        place[...] = values.reshape(place.shape)
    return None if entire is None else entire.reshape(-1)


def _load_piece(piece: Piece) -> np.ndarray | None:
    tensor = piece.tensor
    if tensor.tiny is not None:
        dtype = storage_dtype(tensor.layout["dtype"])
        return np.frombuffer(tensor.tiny, dtype, math.prod(piece.shape)).reshape(piece.shape)
    wanted = (piece.event.seq, piece.reading.role, piece.reading.owner, tensor.name)
    for bundle, entry in _kept_near(piece.rank, piece.event.step):
        if tuple(entry[key] for key in ("event", "role", "owner", "name")) == wanted:
            if "dataset" not in entry:
                return None
            resource_limits.extend_budget(tensor_bytes=bundle.path.stat().st_size)
            return load_verified(piece.rank, bundle, entry, tensor.hash)
    return None


def _kept_near(rank: Rank, step: int) -> Iterator[tuple[TensorFile, dict[str, Any]]]:
    """Files go by the recorder's own count of steps. In each, later entries replace earlier."""
    kept = [bundle for bundle in tensor_files_of(rank) if bundle.purpose == TensorFilePurpose.KEPT]
    for bundle in sorted(kept, key=lambda each: abs(each.step - step)):
        yield from ((bundle, entry) for entry in reversed(bundle.read_index()["tensors"]))
