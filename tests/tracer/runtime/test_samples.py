"""Single samples are recorded at a bounded cost, and without calling the user's dataset."""

import json

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.sample_statistics import OverallStatistics
from ranktrace._tracer.runtime.samples import summaries


@pytest.fixture
def done(ran):
    return ran("sampled")


def samples_in(done, name):
    return open_run(done.folder / name).rank(0).of_kind("samples")


def test_the_dataset_is_not_called_and_no_number_is_drawn(done):
    results = json.loads(done.stdout)
    assert results["recorded"] == results["plain"]
    assert {event.parent.kind for event in samples_in(done, "short")} == {"batch", "forward"}


def test_copies_that_arrive_late_give_the_same_readings(done):
    def contents(event):
        tensors = event.tensors("sample_hash") | event.tensors("sample_statistics")
        return {key: (each.layout, each.hash, each.tiny) for key, each in tensors.items()}

    expected = [contents(event) for event in samples_in(done, "short")]
    assert all(expected)
    assert [contents(event) for event in samples_in(done, "late")] == expected


def test_a_long_run_is_read_at_first_and_then_ever_more_rarely(done):
    forwards = [
        event.parent for event in samples_in(done, "long") if event.parent.kind == "forward"
    ]
    assert [each.step for each in forwards if each.details["grad"]] == [*range(128), 255]
    assert [each.step for each in forwards if not each.details["grad"]] == [130, 260]


def test_a_dataset_too_large_for_samples_to_match_is_known_by_its_identity(done):
    (finding,) = check(open_run(done.folder / "long")).findings
    assert (finding.rule, finding.step) == ("evaluation-on-training-data", 130)


def test_a_hash_ignores_how_long_the_padding_is():
    short = summaries.sample_hashes(np.array([[4, 7, 0], [4, 7, 7], [7, 4, 0]]))
    long = summaries.sample_hashes(np.array([[4, 7, 0, 0, 0]]))
    assert short[0] == long[0]
    assert len(set(short.tolist())) == 3


@pytest.mark.parametrize(("shape", "axes"), [((5, 3, 8, 8), (0, 2, 3)), ((5, 8, 8, 3), (0, 1, 2))])
def test_statistics_are_numpys_for_either_place_of_the_channels(shape, axes):
    images = np.random.default_rng(0).normal(3, 2, shape)
    found = summaries.statistics(images)
    overall = OverallStatistics(*found["overall"])
    assert (overall.mean, overall.deviation) == pytest.approx((images.mean(), images.std()))
    assert found["means"] == pytest.approx(images.mean(axes))
    assert found["deviations"] == pytest.approx(images.std(axes))
