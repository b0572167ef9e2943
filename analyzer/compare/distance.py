"""How far apart two tensors, or two sets of named tensors, are.

A distance is the norm of the difference over the larger of the two norms. A trace holds only
fingerprints, so the norm of the difference is estimated from their sketches. NaN stands for an
unknown distance. Every estimate in the project comes from `measure`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor

# Below this norm a sketch has lost all its digits to the range of float32.
_SMALLEST_SKETCHED_NORM = float(np.finfo(np.float32).tiny)
# Below this norm it has lost too many for a verdict to rest on it.
_SMALLEST_RELIABLE_NORM = 1e-30

_UNNAMED = "(a tensor whose detail was dropped)"


class SketchedVector(NamedTuple):
    """One tensor, or several laid end to end, as far as a distance depends on it."""

    sketch: np.ndarray  # float64, of the finite elements
    norm: float  # of the finite elements
    nonfinite: list[int]  # for each tensor, how many elements are NaN or infinite


class Distance(NamedTuple):
    """The absolute sizes from which a relative distance is made. Unknown ones are NaN."""

    estimate: float  # of the norm of the difference
    norm_change: float  # exact, and a lower bound of the norm of the difference
    larger_norm: float

    @property
    def bounded_estimate(self) -> float:
        """The estimate, moved into the range that the two exact norms allow."""
        if math.isnan(self.estimate):
            return math.nan
        return min(max(self.estimate, self.norm_change), 2 * self.larger_norm)


def measure(ours: SketchedVector, theirs: SketchedVector) -> Distance:
    """Return the distance between the finite elements of two vectors.

    It is unknown if they have different numbers of non-finite elements. Only the estimate is
    unknown if a sketch has overflowed.
    """
    larger_norm = max(ours.norm, theirs.norm)
    if ours.nonfinite != theirs.nonfinite:
        return Distance(math.nan, math.nan, larger_norm)
    with np.errstate(invalid="ignore"):
        estimate = float(np.linalg.norm(ours.sketch - theirs.sketch))
    if not math.isfinite(estimate):
        estimate = math.nan
    return Distance(estimate, abs(ours.norm - theirs.norm), larger_norm)


def fingerprint_distance(
    ours: np.void | np.ndarray, theirs: np.void | np.ndarray, *, best_effort: bool = False
) -> float:
    """Return the relative distance of two fingerprints, or of two arrays of them as two vectors.

    It is 0.0 if all hashes are equal, and NaN if the sketches cannot show the difference: they
    have overflowed or vanished, or it lies in elements that are not finite.

    `best_effort` is for a caller that must give a verdict even then. Tensors too small for their
    sketches are left out, the change of the norm stands in for a sketch that overflowed, and all
    non-finite values are alike, since devices make different NaNs.
    """
    our_rows = np.atleast_1d(ours)
    their_rows = np.atleast_1d(theirs)
    if our_rows.shape != their_rows.shape:
        raise ValueError(f"cannot compare {our_rows.size} fingerprints with {their_rows.size}")
    if best_effort:
        is_tiny = np.maximum(our_rows["norm"], their_rows["norm"]) < _SMALLEST_RELIABLE_NORM
        matters = ~is_tiny | (our_rows["nonfinite"] != their_rows["nonfinite"])
        our_rows, their_rows = our_rows[matters], their_rows[matters]
    differs = our_rows["hash"] != their_rows["hash"]
    if not differs.any():
        return 0.0

    largest_differing = float(np.maximum(our_rows["norm"], their_rows["norm"])[differs].max())
    our_vector, their_vector = _as_vector(our_rows, differs), _as_vector(their_rows, differs)
    return _relative_distance(our_vector, their_vector, largest_differing, best_effort=best_effort)


def _relative_distance(
    ours: SketchedVector, theirs: SketchedVector, largest_differing: float, *, best_effort: bool
) -> float:
    """`largest_differing` is the largest norm among the tensors whose hashes differ."""
    distance = measure(ours, theirs)
    if math.isnan(distance.estimate):
        if best_effort and distance.larger_norm:
            return distance.norm_change / distance.larger_norm
        return math.nan
    if not best_effort:
        if distance.estimate == 0 and any(ours.nonfinite):
            return math.nan  # the difference lies in the non-finite elements
        if 0 < largest_differing < _SMALLEST_SKETCHED_NORM:
            return math.nan
    if distance.larger_norm == 0:  # zeros of different sign or dtype
        return 0.0
    return distance.estimate / distance.larger_norm


def _as_vector(rows: np.ndarray, differs: np.ndarray) -> SketchedVector:
    """Join fingerprints. Those that are equal on both sides add only to the norm."""
    norms = rows["norm"]
    return SketchedVector(
        sketch=rows["sketch"][differs].astype(np.float64),
        norm=float(np.hypot.reduce(norms[~np.isnan(norms)])),  # opaque dtypes have no norm
        nonfinite=rows["nonfinite"][differs].tolist(),
    )


def unknown_as_largest(distance: float) -> float:
    """Return a distance that can be sorted: infinity in place of NaN."""
    return math.inf if math.isnan(distance) else distance


@dataclass(frozen=True)
class TensorDifferences:
    """Which of the tensors that were read together differ, and how far. False if none does."""

    tensors: dict[str, float]  # the distance of each that differs, in the model's order
    compared: int  # how many were compared
    distance: float  # of all compared tensors, taken as one vector

    def __bool__(self) -> bool:
        return bool(self.tensors)

    @property
    def size(self) -> tuple[bool, float]:
        """A sort key, by which any difference is larger than none."""
        return bool(self), unknown_as_largest(self.distance)

    @property
    def furthest_first(self) -> list[str]:
        """The names of the tensors that differ, by falling distance."""
        return sorted(self.tensors, key=lambda name: -unknown_as_largest(self.tensors[name]))


def compare_readings(ours: Reading | None, theirs: Reading | None) -> TensorDifferences:
    """Compare the tensors of two readings, of which one may be absent."""
    if ours and theirs and ours.rollup == theirs.rollup:
        return TensorDifferences({}, ours.count, 0.0)
    present = [reading for reading in (ours, theirs) if reading]
    if not all(reading.has_detail for reading in present):
        return TensorDifferences({_UNNAMED: math.nan}, present[0].count, math.nan)
    our_tensors = ours.tensors() if ours else {}
    their_tensors = theirs.tensors() if theirs else {}
    return compare_tensors(our_tensors, their_tensors)


def compare_tensors(
    ours: Mapping[str, RecordedTensor], theirs: Mapping[str, RecordedTensor]
) -> TensorDifferences:
    """Compare tensors by name. One that a side lacks counts as zeros, like a missing gradient."""
    names = list({**ours, **theirs})
    distances: dict[str, float] = {}
    our_rows = []
    their_rows = []
    for name in names:
        a, b = ours.get(name), theirs.get(name)
        if a is None or b is None:
            present = ours[name] if b is None else theirs[name]
            if present.is_zero:
                continue
            distances[name] = 1.0
            zeros = np.zeros(1, present.fingerprint.dtype)[0]
            our_rows.append(zeros if a is None else a.fingerprint)
            their_rows.append(zeros if b is None else b.fingerprint)
        elif a.layout.get("shape") != b.layout.get("shape"):
            distances[name] = math.nan
        else:
            our_rows.append(a.fingerprint)
            their_rows.append(b.fingerprint)
            if not a.same_as(b):
                distances[name] = _tensor_distance(a, b)

    if not distances:
        joint = 0.0
    elif any(map(math.isnan, distances.values())):
        joint = math.nan
    else:
        joint = fingerprint_distance(np.array(our_rows), np.array(their_rows))
    return TensorDifferences(distances, len(names), joint)


def _tensor_distance(ours: RecordedTensor, theirs: RecordedTensor) -> float:
    if not ours.layout:  # state that is no tensor, such as a generator's, has only a hash
        return math.nan
    if ours.hash == theirs.hash:
        return 0.0
    # This runs for every tensor that differs, so it avoids the arrays of `fingerprint_distance`.
    a, b = _single_vector(ours.fingerprint), _single_vector(theirs.fingerprint)
    return _relative_distance(a, b, max(a.norm, b.norm), best_effort=False)


def _single_vector(row: np.void) -> SketchedVector:
    sketch = row["sketch"].astype(np.float64)
    return SketchedVector(sketch, float(row["norm"]), [int(row["nonfinite"])])
