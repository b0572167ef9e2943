"""The weights from which a NaN came are kept, although the host hears of it after the update."""

import pytest

from ranktrace._tracer.runtime.black_box import device_copy
from tests.tracer.weights_before_nan import KEPT, NOT_KEPT, assert_kept, assert_not_kept


@pytest.mark.parametrize("case", KEPT)
def test_they_are_kept(ran, case):
    assert_kept(ran("weights_before_nan", "cpu", case).folder)


@pytest.mark.parametrize("case", NOT_KEPT)
def test_spoilt_or_unwanted_weights_are_not(ran, case):
    assert_not_kept(ran("weights_before_nan", "cpu", case).folder)


def test_pinned_memory_is_hardly_more_than_the_weights_and_is_used_again():
    sizes = [(4096 * 4096 * 4), 4096 * 4, (11008 * 4096 * 4)] * 20
    blocks = []
    places = device_copy._lay_out(sizes, blocks)
    assert sum(blocks) < 1.15 * sum(sizes)
    assert all(place.offset + place.size <= blocks[place.block] for place in places)
    assert len(set(places)) == len(sizes)
    first_blocks = list(blocks)
    assert (device_copy._lay_out(sizes, blocks), blocks) == (places, first_blocks)
