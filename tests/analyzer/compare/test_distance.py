import math

import pytest

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes


def test_an_unknown_distance_is_the_furthest_and_upsets_no_other():
    apart = TensorDifferences({"near": 0.1, "broken": math.nan, "far": 0.5}, 3, math.nan)
    assert apart.furthest_first == ["broken", "far", "near"]


@pytest.mark.parametrize("rates", [(0.0, math.nan), (math.nan, 0.0)])
def test_a_rate_of_zero_beside_nan(rates):
    (change,) = hyperparameter_changes(*([{"lr": rate}] for rate in rates))
    assert (change.name, math.isnan(change.distance)) == ("lr", True)
