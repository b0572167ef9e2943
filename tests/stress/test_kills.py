"""A few of the kills that `make stress` makes by the hundred."""

import random

import pytest

from tests.stress.kills import kill_one, record_reference


@pytest.mark.parametrize(
    "kills",
    [
        [("rank1", "snapshot"), ("everything", "training"), ("record", "finishing")],
        pytest.param(
            [("launcher", "training"), ("record", "training"), ("rank0", "start-up")],
            marks=pytest.mark.matrix,
        ),
    ],
    ids=["few", "more"],
)
def test_a_killed_job_loses_no_committed_step(tmp_path, kills):
    reference = record_reference(tmp_path / "reference")
    for seed, (victim, phase) in enumerate(kills):
        outcome = kill_one(reference, tmp_path / str(seed), victim, phase, random.Random(seed))
        assert outcome.steps > 0 or phase == "start-up"
