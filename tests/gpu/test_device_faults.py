"""Whole jobs whose device fails, hangs, or captures graphs while the recorder works."""

import json
import math
import shutil
import sys
from types import SimpleNamespace

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ROOT, evidence, run

LAST_STEP = 5


@pytest.fixture
def start(tmp_path):
    shutil.copy(PROGRAMS / "device_faults.py", tmp_path / "train.py")
    variables = {"PYTHONPATH": str(ROOT), "NCCL_SOCKET_IFNAME": "lo"}
    return lambda *words: run(sys.executable, *words, cwd=tmp_path, **variables)


@pytest.fixture
def record(start, tmp_path, device_type):
    def record(scenario, level="step"):
        words = ["record", "-o", "run", "--level", level, "train.py", device_type, scenario]
        done = start("-P", "-m", "ranktrace", *words)
        recorded = open_run(tmp_path / "run")
        return SimpleNamespace(done=done, run=recorded, rank=recorded.rank(0))

    return record


def assert_has_the_nan_step(job):
    backward = job.rank.of_kind("backward")[LAST_STEP]
    assert math.isnan(backward.value("loss")), job.done.stderr
    assert job.rank.of_kind("optimizer_step")[LAST_STEP].readings_of("updated_weight")
    assert ("non-finite", LAST_STEP) in [(each.rule, each.step) for each in check(job.run).findings]


def test_a_device_side_assert_keeps_the_failing_step_and_the_traceback(record):
    job = record("asserts")
    assert job.done.returncode == 1, job.done.stderr
    assert ", in asserts\n" in job.done.stderr
    assert "a probe failed" not in job.done.stderr
    (exception,) = job.rank.of_kind("exception")
    assert "device-side assert" in exception.details["message"]
    assert_has_the_nan_step(job)
    # These are of the step that was queued behind the assert.
    readings, *whole_tensors = (gap.details["cause"] for gap in job.rank.of_kind("gap"))
    assert "never sent its last" in readings
    assert all(cause.startswith("the device failed") for cause in whole_tensors)
    assert list(job.run.path.rglob("blackbox*"))


def test_an_abort_keeps_what_arrived_after_the_last_probe(record):
    assert_has_the_nan_step(record("is_aborted"))


def test_an_abort_keeps_what_arrived_behind_a_stream_that_is_stuck(record):
    stuck, behind = record("is_aborted_with_a_stream_stuck").rank.of_kind("log")
    assert not stuck.readings_of("logged")
    assert behind.value("logged") == 1


def test_a_probe_on_another_thread_reads_during_a_capture(record):
    job = record("is_captured_beside_a_thread")
    assert job.done.returncode == 0, job.done.stderr
    assert not job.rank.of_kind("gap")
    _, on_the_thread, _ = job.rank.of_kind("forward")
    assert on_the_thread.readings_of("output")


@pytest.mark.parametrize("level", ["step", "op"])
def test_a_compiled_collectives_buffer_is_not_kept_alive(record, level):
    job = record("reduces_in_a_memory_pool", level)
    assert job.done.returncode == 0, job.done.stderr
    (collective,) = job.rank.of_kind("collective")
    assert collective.succeeded


@pytest.mark.parametrize("level", ["step", "op"])
def test_reduce_overhead_with_a_collective(record, start, device_type, level):
    job = record("reduces_overhead", level)
    assert job.done.returncode == 0, job.done.stderr
    assert [gap.details for gap in job.rank.of_kind("gap")] == []
    assert len(job.rank.of_kind("collective")) > 1
    if level == "step":
        plain = start("train.py", device_type, "reduces_overhead")
        assert evidence(plain.stdout) == evidence(job.done.stdout)


def test_doctor_runs_the_kernels_trial(start, device_type):
    done = start("-P", "-m", "ranktrace", "doctor", "--format", "json")
    statuses = [
        each["status"] for each in json.loads(done.stdout)["checks"] if each["name"] == "gpu"
    ]
    assert statuses == (["ok"] if device_type == "cuda" else []), done.stdout
