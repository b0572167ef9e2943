"""Puts whole tensors together from the shards that ranks hold, and measures the gap between two.

Sketches are linear, so a whole tensor's sketch is the sum of its shards'. That lets a diff compare
runs that shard their parameters differently.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.distance import SketchedVector, measure
from ranktrace._analyzer.compare.sketches import Sketch
from ranktrace._analyzer.compare.tolerance import SKETCH_RESOLUTION
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor

# Of a tensor on which replicas disagree. It bounds the work where every rank has its own value.
_MAX_VERSIONS = 8
# In a sketch with fewer buckets in use, any change may fall into a single one.
_MIN_BUCKETS_IN_USE = 3
# A bucket has changed alone if it changed this many times as much as any other.
_LONE_BUCKET_RATIO = 1000


class TensorShard(NamedTuple):
    """What one rank holds of a tensor, which may be all of it, and where that was read."""

    rank: Rank
    event: Event
    reading: Reading
    tensor: RecordedTensor

    @property
    def is_sharded(self) -> bool:
        """Whether a framework declares it a part of a larger tensor."""
        return "whole_shape" in self.tensor.layout

    @property
    def is_declared(self) -> bool:
        """Whether a framework says who else holds it, or the rest of it."""
        return bool(self.reading.replicas) or self.is_sharded

    @property
    def has_known_position(self) -> bool:
        """Whether the trace says where in the whole tensor it lies."""
        layout = self.tensor.layout
        return not self.is_sharded or "offsets" in layout or "start" in layout

    @property
    def position(self) -> Hashable:
        """Identifies the part of the whole tensor that it covers."""
        layout = self.tensor.layout
        return tuple(layout.get("offsets", ())), layout.get("start", 0), tuple(self.shape)

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.layout.get("shape", ()))

    @property
    def whole_shape(self) -> list[int]:
        return list(self.tensor.layout.get("whole_shape", self.shape))


class UnshardedFingerprint(NamedTuple):
    """The values of an `UnshardedTensor` without its events, so that a worker can send them."""

    shape: list[int]
    norm: float
    sketch: Sketch
    nonfinite: int
    hashes: dict[Hashable, int]


@dataclass(frozen=True)
class UnshardedTensor:
    """A whole tensor, as the shards that cover it once."""

    shape: list[int]
    shards: Sequence[TensorShard]

    @property
    def first_shard(self) -> TensorShard:
        """The shard that stands for the whole where a rank, an event or a layout is needed."""
        return self.shards[0]

    @property
    def dtype(self) -> str:
        return str(self.first_shard.tensor.layout.get("dtype", ""))

    @cached_property
    def norm(self) -> float:
        """The Euclidean norm, or 0 for dtypes that hold no numbers."""
        norm = math.hypot(*(shard.tensor.norm for shard in self.shards))
        return 0.0 if math.isnan(norm) else norm

    @cached_property
    def sketch(self) -> Sketch:
        sketches = [shard.tensor.fingerprint["sketch"] for shard in self.shards]
        return np.asarray(np.sum(sketches, axis=0, dtype=np.float64))

    @property
    def nonfinite(self) -> int:
        return sum(int(shard.tensor.fingerprint["nonfinite"]) for shard in self.shards)

    @cached_property
    def hashes(self) -> dict[Hashable, int]:
        """The hash of each shard, by its position. Hashes cannot be added up."""
        if len(self.shards) == 1:
            return {None: self.first_shard.tensor.hash}
        return {shard.position: shard.tensor.hash for shard in self.shards}

    @property
    def fingerprint(self) -> UnshardedFingerprint:
        return UnshardedFingerprint(self.shape, self.norm, self.sketch, self.nonfinite, self.hashes)


UnshardedByName = Mapping[str, UnshardedTensor]


def assemble(shards: Iterable[TensorShard]) -> list[UnshardedTensor]:
    """Return the tensor that the shards make up, once for each way in which replicas disagree.

    The list is empty if the shards do not cover a whole tensor.
    """
    placed = [shard for shard in shards if shard.has_known_position]
    copies_by_position = _distinct_copies(placed)
    usual = {position: copies[0] for position, copies in copies_by_position.items()}
    covered = sum(math.prod(shard.shape) for shard in usual.values())
    if not usual or covered != math.prod(placed[0].whole_shape):
        return []
    versions = [usual]
    for position, copies in copies_by_position.items():
        for copy in copies[1:]:
            if len(versions) < _MAX_VERSIONS:
                versions.append(usual | {position: copy})
    return [UnshardedTensor(placed[0].whole_shape, list(each.values())) for each in versions]


def _distinct_copies(shards: list[TensorShard]) -> dict[Hashable, list[TensorShard]]:
    """Group shards by position, one for each value. If a rank holds it all, ignore the parts."""
    entire = [each for each in shards if math.prod(each.shape) == math.prod(each.whole_shape)]
    by_position: dict[Hashable, dict[int, TensorShard]] = {}
    for shard in entire or shards:
        if entire or 0 not in shard.shape:
            position = None if entire else shard.position
            by_position.setdefault(position, {}).setdefault(shard.tensor.hash, shard)
    return {position: list(copies.values()) for position, copies in by_position.items()}


def local_tensors(
    rank: Rank, event: Event, role: str, owner: str | None = None
) -> dict[str, UnshardedTensor]:
    """Return the tensors that one call read, by name. A shard is taken for a whole tensor."""
    found: dict[str, UnshardedTensor] = {}
    for reading in event.readings_of(role, owner):
        for name, tensor in reading.tensors().items():
            shard = TensorShard(rank, event, reading, tensor)
            found.setdefault(name, UnshardedTensor(shard.shape, [shard]))
    return found


class TensorGap(NamedTuple):
    """How far apart two whole tensors are. Sizes are absolute, and NaN where they are unknown."""

    size: float  # the estimated norm of the difference
    norm_change: float  # exact, and a lower bound of `size`
    larger_norm: float
    same_bits: bool | None  # None if the sides are sharded differently, so hashes cannot tell
    shape: Sequence[int]

    @property
    def is_of_a_vector(self) -> bool:
        """Whether the tensor is a vector or a scalar, as a bias is."""
        return sum(length > 1 for length in self.shape) < 2

    @property
    def distance(self) -> float:
        """The size, relative to the larger norm."""
        return self.size / self.larger_norm if self.larger_norm else self.size

    @property
    def bits_differ(self) -> bool:
        """Whether the bits are known to differ."""
        if self.same_bits is None:
            return not self.distance <= SKETCH_RESOLUTION
        return not self.same_bits


def tensor_gap(
    ours: UnshardedTensor | None, theirs: UnshardedTensor | None, factor: float = 1.0
) -> TensorGap:
    """Return the gap between `factor` times our tensor and theirs.

    An absent tensor counts as zeros, as a missing gradient does.
    """
    if ours is None or theirs is None:
        present = ours or theirs
        assert present is not None
        size = math.nan if present.nonfinite else present.norm
        return TensorGap(size, size, present.norm, size == 0, present.shape)

    larger_norm = max(factor * ours.norm, theirs.norm)
    if ours.shape != theirs.shape:
        return TensorGap(math.nan, math.nan, larger_norm, False, ours.shape)
    same_bits = _have_same_bits(ours, theirs)
    if same_bits and factor == 1:
        return TensorGap(0.0, 0.0, larger_norm, True, ours.shape)
    distance = measure(
        SketchedVector(factor * ours.sketch, factor * ours.norm, [ours.nonfinite]),
        SketchedVector(theirs.sketch, theirs.norm, [theirs.nonfinite]),
    )
    size = distance.bounded_estimate
    return TensorGap(size, distance.norm_change, larger_norm, same_bits, ours.shape)


def _have_same_bits(ours: UnshardedTensor, theirs: UnshardedTensor) -> bool | None:
    if ours.nonfinite != theirs.nonfinite:
        return False
    if ours.hashes.keys() != theirs.hashes.keys():
        return None
    return ours.hashes == theirs.hashes


def joint_distance(gaps: Iterable[TensorGap]) -> float:
    """Return the relative distance of several tensors, taken as one vector."""
    gaps = list(gaps)
    norm = math.hypot(*(gap.larger_norm for gap in gaps))
    size = math.hypot(*(gap.size for gap in gaps))
    return size / norm if norm else size


def single_element_change(
    ours: UnshardedTensor | UnshardedFingerprint, theirs: UnshardedTensor | UnshardedFingerprint
) -> float | None:
    """Return by how much one element differs, or None unless it seems to be the only one.

    An element goes into one bucket of a sketch and into no other. The change is infinite if the
    element is not finite on one side.
    """
    if ours.shape != theirs.shape or np.count_nonzero(ours.sketch) < _MIN_BUCKETS_IN_USE:
        return None
    newly_nonfinite = abs(ours.nonfinite - theirs.nonfinite)
    if newly_nonfinite > 1:
        return None
    with np.errstate(invalid="ignore"):
        *_, second, largest = np.sort(np.abs(ours.sketch - theirs.sketch))
    # Extreme values are added up in another way, which rounds the other buckets differently.
    others_agree = second <= SKETCH_RESOLUTION * min(ours.norm, theirs.norm)
    if not (others_agree and second < largest / _LONE_BUCKET_RATIO):
        return None
    return math.inf if newly_nonfinite else float(largest)
