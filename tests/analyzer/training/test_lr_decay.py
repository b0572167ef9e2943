from math import nan

import pytest

from ranktrace._analyzer.training.lr_decay import end_of_decay
from tests.analyzer.training.rate_curves import cosine, line


@pytest.mark.parametrize("share", [0.02, 0.25, 0.5, 0.9])
@pytest.mark.parametrize("length", [500, 100_000])
def test_the_end_of_a_decay_follows_from_its_beginning(length, share):
    def square(at):
        return (1 - at / length) ** 2

    for rate in (cosine(length), cosine(length, floor=0.4), line(length), square):
        end = end_of_decay([rate(at) for at in range(int(share * length))])
        assert end.latest == pytest.approx(length, rel=0.005)


@pytest.mark.parametrize("rate", [lambda at: 0.99**at, lambda at: at**-0.5, float, lambda at: nan])
def test_some_rates_have_no_end(rate):
    assert end_of_decay([rate(at) for at in range(1, 100)]) is None
