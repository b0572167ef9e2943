"""How two sets of named tensors differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ranktrace._tracer.format.fingerprint import distance
from ranktrace._tracer.format.reading.reader import Reading, RecordedTensor

_UNNAMED = "(a tensor whose detail was dropped)"


@dataclass(frozen=True)
class TensorDifferences:
    """Distances are relative estimates, and NaN where non-finite values or shapes forbid one."""

    tensors: dict[str, float]  # those that differ, in the model's order
    compared: int
    distance: float  # of all compared tensors, taken as one vector

    def __bool__(self) -> bool:
        return bool(self.tensors)

    @property
    def size(self) -> tuple[bool, float]:
        """For ordering."""
        return bool(self), unknown_as_largest(self.distance)

    @property
    def furthest_first(self) -> list[str]:
        return sorted(self.tensors, key=lambda name: -unknown_as_largest(self.tensors[name]))


def unknown_as_largest(distance: float) -> float:
    """An unknown distance counts as the largest."""
    return math.inf if math.isnan(distance) else distance


def compare_readings(ours: Reading | None, theirs: Reading | None) -> TensorDifferences:
    present = [reading for reading in (ours, theirs) if reading]
    if ours and theirs and ours.rollup == theirs.rollup:
        return TensorDifferences({}, ours.count, 0.0)
    if not all(reading.has_detail for reading in present):
        return TensorDifferences({_UNNAMED: math.nan}, present[0].count, math.nan)
    return compare_tensors(ours.tensors() if ours else {}, theirs.tensors() if theirs else {})


def compare_tensors(
    ours: Mapping[str, RecordedTensor], theirs: Mapping[str, RecordedTensor]
) -> TensorDifferences:
    """A tensor that one side lacks counts as zeros there, as a missing gradient does."""
    distances: dict[str, float] = {}
    rows = []
    names = list({**ours, **theirs})
    for name in names:
        a, b = ours.get(name), theirs.get(name)
        if a is None or b is None:
            present = ours[name] if b is None else theirs[name]
            if present.is_zero:
                continue
            zeros = np.zeros(1, present.fingerprint.dtype)[0]
            distances[name] = 1.0
            rows.append((zeros, present.fingerprint) if a is None else (present.fingerprint, zeros))
        elif a.layout.get("shape") != b.layout.get("shape"):
            distances[name] = math.nan
        else:
            rows.append((a.fingerprint, b.fingerprint))
            if not a.same_as(b):
                # State that is no tensor, such as a generator's, has only a hash.
                distances[name] = distance(a.fingerprint, b.fingerprint) if a.layout else math.nan
    if any(map(math.isnan, distances.values())):
        return TensorDifferences(distances, len(names), math.nan)
    joint = distance(*map(np.array, zip(*rows, strict=True))) if distances else 0.0
    return TensorDifferences(distances, len(names), joint)
