"""Shards add up, and two sketches tell how far apart their tensors are."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ranktrace._analyzer.compare.distance import fingerprint_distance as distance
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice
from ranktrace._tracer.fingerprint.tensors import fingerprint
from tests.tracer.fingerprint.support import (
    FLOATS,
    assert_sketches_agree,
    examples,
    gaussian,
    random_bits,
    row_of,
    seeds,
)

wholes = st.builds(
    lambda shape, seed, dtype: gaussian(*shape, seed=seed, dtype=dtype),
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    seeds,
    st.sampled_from([*FLOATS, torch.complex64]),
)


def intervals(data, size):
    cuts = data.draw(st.lists(st.integers(0, size), max_size=3))
    return list(itertools.pairwise([0, *sorted(cuts), size]))


def assert_add_up(whole, shards, placements):
    expected, rows = row_of(whole), fingerprint(shards, placements).result()
    total = rows["sketch"].sum(axis=0, dtype=np.float64)
    assert_sketches_agree(total, expected["sketch"], expected["norm"])
    assert math.hypot(*rows["norm"]) == pytest.approx(expected["norm"], rel=2e-6)


@examples(60)
@given(wholes, st.data())
def test_blocks_add_up(whole, data):
    boxes = list(itertools.product(*(intervals(data, size) for size in whole.shape)))
    shards = [whole[tuple(slice(*interval) for interval in box)] for box in boxes]
    placements = [Block(tuple(whole.shape), tuple(start for start, _ in box)) for box in boxes]
    assert_add_up(whole, shards, placements)


@examples(60)
@given(wholes, st.data())
def test_flat_slices_add_up(whole, data):
    pieces = intervals(data, whole.numel())
    shards = [whole.flatten()[start:stop] for start, stop in pieces]
    assert_add_up(whole, shards, [FlatSlice(tuple(whole.shape), start) for start, _ in pieces])


def test_placement_changes_the_sketch_only():
    shard = gaussian(4, 64)
    alone, placed = row_of(shard), row_of(shard, Block((8, 64), (4, 0)))
    assert alone[["hash", "norm", "max_abs"]] == placed[["hash", "norm", "max_abs"]]
    assert not np.allclose(alone["sketch"], placed["sketch"])


@pytest.mark.parametrize(
    "placement",
    [
        Block((4, 4), (3, 0)),
        Block((4, 4), (-1, 0)),
        Block((16,), (0,)),
        Block((4, 4), (0,)),
        FlatSlice((4, 4), 9),
        FlatSlice((4, 4), -1),
    ],
)
def test_a_placement_that_does_not_fit_is_refused(placement):
    with pytest.raises(ValueError, match=r"shape \(2, 4\) does not fit"):
        row_of(torch.ones(2, 4), placement)


def test_an_empty_shard_fits_anywhere():
    assert not row_of(torch.empty(0), Block((3, 5), (4, 0)))["sketch"].any()


DIFFERENCES = {
    "gaussian": lambda noise: noise,
    "rank one": lambda noise: torch.outer(noise[:, 0], noise[-1]),
    "one row": lambda noise: noise[:1],
    "one column": lambda noise: noise[:, :1],
    "constant": torch.ones_like,
    "constant column": lambda noise: torch.ones_like(noise[:, :1]),
    "diagonal": lambda noise: torch.eye(*noise.shape),
    "one element": lambda noise: noise[:1, :1],
}


@pytest.fixture(scope="module", params=[(8, 32), (32, 31), (32, 33), (16, 256)], ids=str)
def noises(request):
    # Even ideal signs put 3% of estimates below 0.75, so the 5th percentile needs many trials.
    return gaussian(2000, *request.param)


@pytest.mark.parametrize("make", DIFFERENCES.values(), ids=DIFFERENCES)
def test_estimates_are_within_a_quarter_nine_times_in_ten(make, noises):
    trials, _, columns = noises.shape
    differences = list(map(make, noises))
    whole = (trials << 32, columns)
    rows = fingerprint(differences, [Block(whole, (i << 32, 0)) for i in range(trials)]).result()
    low, high = np.percentile(np.linalg.norm(rows["sketch"], axis=1) / rows["norm"], [5, 95])
    assert 0.75 < low <= high < 1.25


def test_two_equal_differences_cancel_one_time_in_64():
    trials = 6400
    pair = torch.ones(2, 1)
    placements = [Block((2 * trials, 64), (2 * i, 0)) for i in range(trials)]
    sketches = fingerprint([pair] * trials, placements).result()["sketch"]
    assert (~sketches.any(axis=1)).sum() == pytest.approx(trials / 64, rel=0.3)


def test_distance_is_exact_up_to_32_elements():
    a, b = gaussian(32, seed=1), 2 * gaussian(32, seed=2)
    expected = float((a - b).norm() / b.norm())
    assert distance(row_of(a), row_of(b)) == pytest.approx(expected, rel=1e-6)
    assert distance(row_of(b), row_of(a)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("size", [1e-1, 1e-3, 1e-6])
def test_distance_resolves_small_differences(size):
    a = gaussian(100_000, seed=1)
    b = a + size * gaussian(100_000, seed=2)
    assert distance(row_of(a), row_of(b)) == pytest.approx(size, rel=0.3)


def test_rows_are_taken_as_one_long_vector():
    same = torch.tensor([12.0, -math.inf])
    opaque = random_bits(3, torch.bits8, seed=0)
    a = fingerprint([torch.tensor([3.0]), torch.tensor([0.0]), same, opaque]).result()
    b = fingerprint([torch.tensor([0.0]), torch.tensor([4.0]), same, opaque]).result()
    assert distance(a, b) == pytest.approx(5 / math.hypot(4, 12))
    assert distance(a[:0], b[:0]) == 0.0
    with pytest.raises(ValueError, match="cannot compare 4 fingerprints with 1"):
        distance(a, b[0])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.tensor([1.0, math.nan]), torch.tensor([1.0, 2.0])),
        (torch.full((999,), 3e38), torch.full((999,), 2e38)),
        (torch.tensor(1e-200, dtype=torch.float64), torch.tensor(2e-200, dtype=torch.float64)),
        (random_bits(9, torch.bits8, seed=1), random_bits(9, torch.bits8, seed=2)),
    ],
    ids=["nan", "overflowed sketch", "vanished sketch", "opaque"],
)
def test_unknowable_distance_is_nan_unless_the_hashes_are_equal(a, b):
    assert math.isnan(distance(row_of(a), row_of(b)))
    assert distance(row_of(a), row_of(a)) == 0.0


def test_zeros_of_either_sign_are_no_distance_apart():
    assert distance(row_of(torch.zeros(3)), row_of(-torch.zeros(3))) == 0.0
