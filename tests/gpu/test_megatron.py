"""megatron-core's GPTModel on one rank, and on two ranks of NCCL that share the GPU."""

import importlib.util

import pytest

from tests.megatron_jobs import LAYOUTS, ForkedJob, LaunchedJob

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="no megatron-core")


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_is_blamed_on_its_rank_and_nothing_else_is_reported(
    forker, tmp_path, device_type, layout
):
    job = ForkedJob(forker, tmp_path, device_type, f"{LAYOUTS[layout]} --fault nan-gradient")
    job.assert_blames_the_last_rank_for_a_nan()


@pytest.mark.parametrize(("ranks", "flags"), [(1, "--dtype float16"), (2, LAYOUTS["data"])])
def test_a_correct_job_replays_from_a_snapshot(tmp_path, device_type, ranks, flags):
    job = LaunchedJob(tmp_path, device_type, flags, ranks)
    assert job.alarms == []
    job.assert_shows_what_megatron_prints()
    job.assert_replays_from_a_snapshot("--unprotected")  # it writes no file
