"""A device without the kernel is read in few steps, which all ranks and a replay share."""

import json
import shutil

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._cli import doctor_checks
from ranktrace._tracer.fingerprint.fused.trial import try_kernel
from ranktrace._tracer.runtime.steps.read_schedule import is_read_in_full
from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, evidence, trace
from tests.devices import StandIn

STEPS, FAULTY_STEP = 70, 20
FULL_STEPS = [0, 1, 2, 3, 64, 65]


@pytest.fixture
def record(forker, tmp_path):
    def record(*faults, ranks=1):
        def start():
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
            words = [PROGRAMS / "without_kernel.py", *faults]
            return forker.run(*words, cwd=tmp_path, ranks=ranks, record_into="run")

        done = despite_gloo_exit_race(start)
        assert done.returncode == 0, done.stderr
        return done, open_run(tmp_path / "run")

    return record


def test_a_long_job_is_read_in_full_in_a_thousandth_of_its_steps():
    full = [step for step in range(100_000) if is_read_in_full(step)]
    assert full[:10] == [*FULL_STEPS, 512, 513, 2048, 2049]
    assert len(full) == 8 + 2 * 48


def test_ranks_read_the_same_few_steps_and_say_so(record, cli):
    done, run = record(ranks=2)
    assert evidence(done.stdout) == ",".join(map(str, FULL_STEPS))  # the steps with slow reads
    assert done.stderr.count("cpu has no fingerprint kernel: it is no NVIDIA GPU") == 1
    assert run.step_count == STEPS
    for rank in run.ranks.values():
        assert rank.file.note("device:cpu")["kernel"] == "torch"
        updates = rank.of_kind("optimizer_step")
        assert [each.step for each in updates if each.readings_of("updated_weight")] == FULL_STEPS
        assert all(each.value("loss") > 0 for each in rank.of_kind("backward"))
        assert rank.of_kind("exit")[0].readings_of("weight")

    checked = cli("check", run.path)
    assert checked.status == 0, checked
    said = " ".join((checked.out + checked.err).split())
    assert "Weights and gradients were read in few steps. No findings" in said
    assert "from step 4 on, the weights, gradients, outputs and collectives of ranks 0" in said
    assert json.loads(cli("diff", run.path, "--format", "json").out)["equal"]


@pytest.mark.matrix
@pytest.mark.parametrize("kernels", ["none", "mixed"])
def test_replicas_that_drift_apart_are_found_at_the_next_shared_step(record, kernels):
    _, run = record("drift", kernels, ranks=2)
    result = check(run)
    assert [(each.category, each.step) for each in result.alarms] == [("replica", 64)]
    assert result.withheld_alarms == []


def test_a_nan_is_found_in_its_own_step(record):
    _, run = record("nan")
    assert [(each.rule, each.step) for each in check(run).alarms] == [("non-finite", FAULTY_STEP)]


@pytest.mark.matrix
def test_a_step_that_was_read_in_part_replays_exactly_and_is_then_read_in_full(tmp_path):
    shutil.copy(PROGRAMS / "without_kernel.py", tmp_path / "train.py")
    words = ["record", "-o", "run", "--snapshot-every", 16, "train.py", "nan"]
    assert trace(*words, cwd=tmp_path, PYTHONPATH=str(ROOT)).returncode == 0
    words = ["replay", "run", "--step", FAULTY_STEP, "--format", "json"]
    result = json.loads(trace(*words, cwd=tmp_path, PYTHONPATH=str(ROOT)).stdout)
    assert (result["exact"], result["from_step"]) == (True, 16), result
    assert result["fault"]["op"].startswith("aten.mul")


@pytest.mark.parametrize(("has_kernel", "status"), [(True, "ok"), (False, "warning")])
def test_doctor_reports_the_kernels_trial(monkeypatch, has_kernel, status):
    gpu = StandIn(monkeypatch.setattr, has_kernel=has_kernel)
    gpu.keep_busy()
    monkeypatch.setattr(doctor_checks, "_ask_python", lambda _: {"T4": try_kernel(gpu.device)})
    result = doctor_checks._check_gpu_kernel()
    assert result.status == status
    assert ("T4: it is no NVIDIA GPU" in result.text) == (not has_kernel)
