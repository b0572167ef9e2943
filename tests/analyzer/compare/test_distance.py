"""Diffs, replays and capsules measure the same distance."""

import math

import numpy as np
import pytest

from ranktrace._analyzer.compare.distance import (
    TensorDifferences,
    compare_tensors,
    fingerprint_distance,
)
from ranktrace._analyzer.compare.unsharded import TensorShard, UnshardedTensor, tensor_gap
from ranktrace._tracer.fingerprint.reference import fingerprint
from ranktrace._tracer.format.tensor import RecordedTensor


def recorded(values):
    array = np.asarray(values, np.float32)
    return RecordedTensor("x", {"dtype": "float32", "shape": list(array.shape)}, fingerprint(array))


def unsharded(tensor):
    return UnshardedTensor(tensor.layout["shape"], [TensorShard(None, None, None, tensor)])


def distances(ours, theirs):
    """As a diff by call, a diff across layouts and a capsule measure it."""
    a, b = recorded(ours), recorded(theirs)
    return [
        compare_tensors({"x": a}, {"x": b}).distance,
        tensor_gap(unsharded(a), unsharded(b)).distance,
        fingerprint_distance(a.fingerprint, b.fingerprint, best_effort=True),
    ]


@pytest.mark.parametrize("shared", [0.0, -math.inf, math.nan])
def test_elements_that_are_not_finite_on_both_sides_are_left_out(shared):
    assert distances([3, 4, shared], [3, 3, shared]) == pytest.approx([0.2] * 3)


@pytest.mark.parametrize(("ours", "theirs"), [([3, math.nan], [3, 4]), ([math.nan] * 2, [0, 0])])
def test_the_distance_is_unknown_if_one_side_has_more_of_them(ours, theirs):
    assert all(map(math.isnan, distances(ours, theirs)))


def test_a_difference_only_in_them_is_never_shown_as_zero():
    differences = compare_tensors({"x": recorded([3, math.inf])}, {"x": recorded([3, math.nan])})
    assert math.isnan(differences.tensors["x"])


def test_a_verdict_falls_back_on_the_norms_if_a_sketch_overflows():
    a, b = (recorded([value] * 999).fingerprint for value in (3e38, 2e38))
    assert math.isnan(fingerprint_distance(a, b))
    assert fingerprint_distance(a, b, best_effort=True) == pytest.approx(1 / 3)


def test_an_unknown_distance_is_the_furthest_and_upsets_no_other():
    apart = TensorDifferences({"near": 0.1, "broken": math.nan, "far": 0.5}, 3, math.nan)
    assert apart.furthest_first == ["broken", "far", "near"]
