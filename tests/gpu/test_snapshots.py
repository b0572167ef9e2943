"""Snapshots of a device's tensors, whose hashes arrive late, with two ranks that share the GPU."""

import pytest

from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, python_on, run
from tests.snapshots import BASE_BYTES, TRAINED_BYTES, LargeStateRun


def record(folder, device_type, ranks, *situations):
    device = "cuda" if device_type == "cuda" else "stand-in"
    command = [*python_on(ranks), PROGRAMS / "large_state.py", device, *situations]
    done = despite_gloo_exit_race(lambda: run(*command, cwd=folder, PYTHONPATH=str(ROOT)))
    assert done.returncode == 0, done.stderr
    done.folder = folder
    return lambda name: LargeStateRun(done, name)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, device_type):
    return record(tmp_path_factory.mktemp("two"), device_type, 2, "replicas", "diverged", "clamped")


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, device_type):
    return record(tmp_path_factory.mktemp("one"), device_type, 1, "little_memory", "ahead")


def test_replicas_and_frozen_tensors_leave_the_device_once(two_ranks):
    recording = two_ranks("replicas")
    recording.assert_true_snapshots([8, 12])
    assert recording.shared_bytes == BASE_BYTES + 2 * TRAINED_BYTES
    assert recording.copied_bytes == BASE_BYTES + 3 * TRAINED_BYTES


@pytest.mark.parametrize("situation", ["diverged", "clamped"])
def test_each_rank_gets_its_own_state_at_the_boundary(two_ranks, situation):
    two_ranks(situation).assert_true_snapshots([4, 8])


def test_a_frozen_base_goes_through_less_pinned_memory_than_its_size(one_rank):
    recording = one_rank("little_memory")
    recording.assert_true_snapshots([4, 8])
    assert recording.facts[0]["pinned"] < 11e6 < BASE_BYTES


def test_a_snapshot_does_not_wait_for_a_busy_device(one_rank):
    recording = one_rank("ahead")
    recording.assert_true_snapshots([4, 8])
    assert recording.copied_bytes == BASE_BYTES + 2 * TRAINED_BYTES
