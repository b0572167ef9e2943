"""Whole tensors, as the sums of the shards that the ranks hold, and how far apart two are."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.sketches import Sketch
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import Reading, RecordedTensor

RESOLUTION = 4e-6  # of sketches and norms, relative to the norm
_MOST_VERSIONS = 8


class Piece(NamedTuple):
    """A tensor, and where it was read."""

    rank: Rank
    event: Event
    reading: Reading
    tensor: RecordedTensor

    @property
    def is_declared(self) -> bool:
        """Whether a framework says who else holds it, or the rest of it."""
        return bool(self.reading.replicas) or "whole_shape" in self.tensor.layout

    @property
    def place(self) -> Hashable:
        """Within the whole."""
        layout = self.tensor.layout
        return tuple(layout.get("offsets", ())), layout.get("start", 0), tuple(self.shape)

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.layout.get("shape", ()))

    @property
    def whole_shape(self) -> list[int]:
        return list(self.tensor.layout.get("whole_shape", self.shape))

    @property
    def is_placed(self) -> bool:
        layout = self.tensor.layout
        return "whole_shape" not in layout or "offsets" in layout or "start" in layout


class WholeFingerprint(NamedTuple):
    """Of a whole, without where it was read."""

    shape: list[int]
    norm: float
    sketch: Sketch
    nonfinite: int
    hashes: dict[Hashable, int]


@dataclass(frozen=True)
class Whole:
    shape: list[int]
    pieces: Sequence[Piece]

    @property
    def dtype(self) -> str:
        return str(self.pieces[0].tensor.layout.get("dtype", ""))

    @cached_property
    def norm(self) -> float:
        """0 for dtypes that hold no numbers."""
        norm = math.hypot(*(piece.tensor.norm for piece in self.pieces))
        return 0.0 if math.isnan(norm) else norm

    @cached_property
    def sketch(self) -> Sketch:
        sketches = [piece.tensor.fingerprint["sketch"] for piece in self.pieces]
        return np.asarray(np.sum(sketches, axis=0, dtype=np.float64))

    @property
    def nonfinite(self) -> int:
        return sum(int(piece.tensor.fingerprint["nonfinite"]) for piece in self.pieces)

    @cached_property
    def hashes(self) -> dict[Hashable, int]:
        if len(self.pieces) == 1:
            return {None: self.pieces[0].tensor.hash}
        return {piece.place: piece.tensor.hash for piece in self.pieces}

    @property
    def fingerprint(self) -> WholeFingerprint:
        return WholeFingerprint(self.shape, self.norm, self.sketch, self.nonfinite, self.hashes)


class Gap(NamedTuple):
    """Between two tensors. The sizes are absolute, and NaN where there is no estimate."""

    size: float
    of_norms: float  # a lower bound, and no estimate
    larger_norm: float
    same_bits: bool | None  # None where the sides are cut differently, so that hashes cannot tell
    shape: Sequence[int]

    @property
    def is_of_a_vector(self) -> bool:
        return sum(size > 1 for size in self.shape) < 2

    @property
    def distance(self) -> float:
        return self.size / self.larger_norm if self.larger_norm else self.size

    @property
    def is_certain(self) -> bool:
        """Whether the bits are known to differ."""
        return not self.distance <= RESOLUTION if self.same_bits is None else not self.same_bits


def gap(a: Whole | None, b: Whole | None, factor: float = 1.0) -> Gap:
    """Of `factor` times `a`, and `b`. An absent tensor is zeros, as a missing gradient is."""
    if a is None or b is None:
        present = a or b
        assert present is not None
        size = math.nan if present.nonfinite else present.norm
        return Gap(size, size, present.norm, size == 0, present.shape)
    larger = max(factor * a.norm, b.norm)
    same_bits = a.hashes == b.hashes if a.hashes.keys() == b.hashes.keys() else None
    if a.shape != b.shape or a.nonfinite != b.nonfinite:
        return Gap(math.nan, math.nan, larger, False, a.shape)
    if same_bits and factor == 1:
        return Gap(0.0, 0.0, larger, True, a.shape)
    with np.errstate(invalid="ignore"):
        estimate = float(np.linalg.norm(factor * a.sketch - b.sketch))
    of_norms = abs(factor * a.norm - b.norm)
    size = min(max(estimate, of_norms), 2 * larger) if math.isfinite(estimate) else math.nan
    return Gap(size, of_norms, larger, same_bits, a.shape)


def joint_distance(gaps: Iterable[Gap]) -> float:
    """Of several tensors as one vector."""
    gaps = list(gaps)
    norm = math.hypot(*(each.larger_norm for each in gaps))
    size = math.hypot(*(each.size for each in gaps))
    return size / norm if norm else size


def common_factor(ours: Mapping[str, Whole], theirs: Mapping[str, Whole]) -> float | None:
    """The typical ratio of their norms to ours."""
    pairs = [(ours[name].norm, theirs[name].norm) for name in ours if name in theirs]
    ratios = [b / a for a, b in pairs if a and b]
    return median(ratios) if ratios else None


def versions(pieces: Iterable[Piece]) -> list[Whole]:
    """One for each way in which replicas disagree. None if the pieces do not make a whole."""
    places: dict[Hashable, dict[int, Piece]] = {}
    pieces = [piece for piece in pieces if piece.is_placed]
    entire = [p for p in pieces if math.prod(p.shape) == math.prod(p.whole_shape)]
    for piece in entire or pieces:
        if entire or 0 not in piece.shape:
            at = None if entire else piece.place
            places.setdefault(at, {}).setdefault(piece.tensor.hash, piece)
    usual = {at: next(iter(copies.values())) for at, copies in places.items()}
    held = sum(math.prod(piece.shape) for piece in usual.values())
    if not usual or held != math.prod(pieces[0].whole_shape):
        return []
    others = [(at, piece) for at, copies in places.items() for piece in list(copies.values())[1:]]
    choices = [usual, *(usual | {at: piece} for at, piece in others[: _MOST_VERSIONS - 1])]
    return [Whole(pieces[0].whole_shape, list(choice.values())) for choice in choices]


def as_read(rank: Rank, event: Event, role: str, owner: str | None = None) -> dict[str, Whole]:
    """The tensors of one call, each taken for a whole."""
    found: dict[str, Whole] = {}
    for reading in event.readings_of(role, owner):
        for name, tensor in reading.tensors().items():
            piece = Piece(rank, event, reading, tensor)
            found.setdefault(name, Whole(piece.shape, [piece]))
    return found
