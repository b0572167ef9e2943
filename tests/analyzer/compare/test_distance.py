"""Diffs, replays and capsules measure the same distance."""

import math

from ranktrace._analyzer.compare.distance import TensorDifferences


def test_an_unknown_distance_is_the_furthest_and_upsets_no_other():
    apart = TensorDifferences({"near": 0.1, "broken": math.nan, "far": 0.5}, 3, math.nan)
    assert apart.furthest_first == ["broken", "far", "near"]
