"""How a run was recorded does not limit its replay."""

import pytest

import ranktrace
from tests.commands import PROGRAMS, ask

pytestmark = pytest.mark.matrix


def test_a_snapshot_is_reached_by_the_step_count_that_named_it(recorded):
    folder = recorded(PROGRAMS / "old_counts.py", options=("--snapshot-every", 7)).folder
    result = ask("replay", "run", "--step", 11, cwd=folder)
    assert (result["exact"], result["method"], result["fallbacks"]) == (True, "dry-steps", [])


def test_kept_tensors_may_exceed_the_size_limit_of_the_recording(recorded, tmp_path):
    folder = recorded(PROGRAMS / "wide_layer.py", options=("--max-size", "1M")).folder
    ask("replay", "run", "--step", 1, "--keep", "grads", "-o", tmp_path / "kept", cwd=folder)
    gradient = ranktrace.open_run(tmp_path / "kept").tensor("weight", step=1, role="gradient")
    assert gradient.shape == (1000, 1000)
