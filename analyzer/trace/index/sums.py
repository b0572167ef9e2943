"""Tells from readings' digests alone that a sum over ranks is right, as nearly all are.

A digest's sketch is a random projection of its tensors' sketches onto 32 numbers. The chance that
it shows less than a quarter of an error is 2e-14. Whatever is not cleared here is audited in full.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ranktrace._analyzer.compare.sketches import sum_tolerance_of_dtypes
from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS
from ranktrace._tracer.format.reading.digests import TensorSet
from ranktrace._tracer.format.reading.reader import Reading

_MARGIN = 4
TERM = np.dtype(
    [
        ("count", "u4"),  # 0 if nothing was read
        ("is_placed", "?"),  # each tensor, within the whole payload
        ("names", "u8"),  # a hash
        ("hashes", "u8"),  # see `joint_hash`
        ("tolerance", "f4"),  # infinite for what cannot be audited, NaN for what is not known
        ("norm", "f8"),
        ("sketch", "f4", (SKETCH_BUCKETS,)),
    ]
)
Term = tuple[int, bool, int, int, float, float, np.ndarray]
NOTHING: Term = (0, False, 0, 0, math.inf, 0.0, np.zeros(SKETCH_BUCKETS))
UNKNOWN: Term = (1, False, 0, 0, math.nan, math.nan, np.zeros(SKETCH_BUCKETS))


def term_of(readings: Sequence[Reading]) -> Term:
    if len(readings) != 1:
        return UNKNOWN if readings else NOTHING
    digest = readings[0].digest
    if not digest.marks:
        return NOTHING
    tolerance, is_placed = _traits(digest.contents)
    tolerance = math.inf if digest.nonfinite else tolerance
    hashes = digest.contents.names_hash, joint_hash(digest.hashes)
    return len(digest.marks), is_placed, *hashes, tolerance, digest.norm, digest.sketch


def joint_hash(hashes: np.ndarray) -> int:
    """Of several in order. That of one is itself."""
    return int(hashes.dot(_odd_numbers(len(hashes))))


def is_cleared(results: np.ndarray, terms: np.ndarray, divisor: int) -> bool:
    """Whether an audit would pass each of `results` as the sum of `terms` over `divisor`."""
    tolerances = np.maximum(results["tolerance"], terms["tolerance"].max())
    with np.errstate(all="ignore"):
        errors = results["sketch"] - terms["sketch"].sum(axis=0, dtype=np.float64) / divisor
        limits = tolerances * (math.sqrt(len(terms)) * terms["norm"].sum() / divisor / _MARGIN)
        is_small = np.sqrt((errors * errors).sum(axis=1)) <= limits
    return bool((is_small | (tolerances == math.inf)).all())


def total(terms: np.ndarray) -> np.ndarray:
    """As one term."""
    joined = terms[:1].copy()
    with np.errstate(all="ignore"):
        joined["tolerance"], joined["sketch"] = (
            terms["tolerance"].max(),
            terms["sketch"].sum(axis=0),
        )
    return joined


@lru_cache(256)
def _odd_numbers(count: int) -> np.ndarray:
    return np.arange(1, 2 * count, 2, dtype=np.uint64)


@lru_cache(256)
def _traits(contents: TensorSet) -> tuple[float, bool]:
    tolerance = sum_tolerance_of_dtypes(layout.get("dtype", "") for layout in contents.layouts)
    return tolerance or math.inf, all("start" in layout for layout in contents.layouts)
