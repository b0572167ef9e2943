"""From `trace record` to a capsule that runs after everything else is gone."""

import shutil

import pytest

from tests.commands import PROGRAMS, ask, despite_gloo_exit_race, trace
from tests.replay.capsule.support import line_marked

SCRIPT = PROGRAMS / "four_models.py"
matrix = pytest.mark.matrix


def save_and_delete(tmp_path, kind, ranks, *options):
    """Return the answer of the replay that saved `step.h5`."""
    (job := tmp_path / "job").mkdir()
    shutil.copy(SCRIPT, job / "train.py")
    launch = ["-n", ranks] if ranks > 1 else []
    record = ["record", "-o", "run", "--force", *launch, "train.py", kind]
    assert despite_gloo_exit_race(lambda: trace(*record, cwd=job)).returncode == 0
    saving = ["--step", 2, "--rank", ranks - 1, "--save", tmp_path / "step.h5", *options]
    answer = ask("replay", "run", *saving, cwd=job)
    shutil.rmtree(job)
    assert answer["exact"]
    return answer


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        pytest.param("gpt2", 1, marks=matrix),
        pytest.param("ddp", 2, marks=matrix),
        pytest.param("fsdp2", 2, marks=matrix),
    ],
)
def test_a_capsule_replays_exactly_after_the_script_is_deleted(tmp_path, kind, ranks):
    save_and_delete(tmp_path, kind, ranks)
    answer = ask("replay", "step.h5", "--precision", cwd=tmp_path)
    assert {key: answer[key] for key in ("step", "exact", "method", "fault", "ranks")} == {
        "step": 2,
        "exact": True,
        "method": "capsule",
        "fault": None,
        "ranks": [ranks - 1],
    }
    assert answer["results"]["weight"]["recomputed"] == answer["results"]["weight"]["total"] > 0
    assert {each["cause"] for each in answer["as_data"]} == ({"collective"} if ranks > 1 else set())
    assert not any(line["flagged"] for line in answer["precision"]["lines"])


@matrix
def test_a_batchnorm_cnn_too_and_its_cancellation_is_found_both_ways(tmp_path):
    planted = line_marked("cancels", SCRIPT)
    lines = save_and_delete(tmp_path, "cnn", 1, "--precision")["precision"]["lines"]
    assert [each["locations"][0] for each in lines if each["flagged"]] == [
        {"file": "train.py", "line": planted}
    ]
    done = trace("replay", "step.h5", "--device", "cpu", "--precision", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Step 2 of rank 0 replayed exactly from its capsule." in done.stdout
    assert f"train.py:{planted} |  loss = loss + (torch.sqrt(" in done.stdout

    (tmp_path / "cut.h5").write_bytes((tmp_path / "step.h5").read_bytes()[:-100])
    done = trace("replay", "cut.h5", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("trace: cut.h5 is not a valid capsule: it is cut short")


@matrix
@pytest.mark.parametrize(
    "name",
    ["sqrt_at_zero_nan_in_backward", "fp16_attention_overflow", "one_rank_crashes_on_bad_label"],
)
def test_a_capsule_names_the_fault_that_its_replay_did(recorded_case, tmp_path, name):
    saved = ask("replay", "run", "--save", tmp_path / "step.h5", cwd=recorded_case(name).folder)
    alone = ask("replay", "step.h5", cwd=tmp_path)
    assert (alone["exact"], alone["step"]) == (True, saved["step"])
    assert saved["fault"] is not None
    assert alone["fault"] == saved["fault"]
