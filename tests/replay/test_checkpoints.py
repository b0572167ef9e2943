"""Replays that start from a checkpoint which the job saved itself. No snapshot is taken."""

import json
import os
import shutil

import pytest
import torch

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning import starts
from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan
from ranktrace._tracer.format.checkpoint_marks import tensor_entries
from ranktrace._tracer.format.tensor_files import tensor_files_in
from tests.commands import PROGRAMS, trace

SCRIPT = PROGRAMS / "saves_checkpoints.py"
FRAMEWORKS = PROGRAMS / "framework_checkpoints.py"
NO_SNAPSHOTS = ("--snapshot-every", 0)


@pytest.fixture
def replayed(recorded, cli):
    def replay(*arguments, script=SCRIPT, ranks=1, step=12, options=()):
        recording = recorded(script, *arguments, ranks=ranks, options=NO_SNAPSHOTS)
        files = sorted(recording.folder.glob("saved/**/*.*"))
        before = [(file, file.stat().st_mtime_ns) for file in files]
        done = cli("replay", recording.run, "--step", step, *options, "--format", "json")
        assert [(file, file.stat().st_mtime_ns) for file in files] == before
        return json.loads(done.out)

    return replay


def assert_exact_from(result, step, method="dry-steps"):
    assert result["fallbacks"] == []
    assert (result["exact"], result["method"], result["from_step"]) == (True, method, step)
    assert result["checkpoint"]


def test_torch_save(replayed):
    result = replayed("torch_save", "--resumes", "--own-state")
    assert_exact_from(result, 10)
    assert [path.rpartition("/")[2] for path in result["checkpoint"]] == ["10.pt"]


def test_a_mark_holds_no_weights_and_no_data(recorded):
    run = recorded(SCRIPT, "torch_save", "--resumes", "--own-state", options=NO_SNAPSHOTS).run
    (index,) = [
        file.read_index() for file in tensor_files_in(run / "rank0.tensors") if file.step == 10
    ]
    del index["rng"], index["marks"], index["generators"], index["buffers"]
    stored = [entry["layout"]["shape"] for entry in tensor_entries(index) if "dataset" in entry]
    assert stored
    assert all(shape in ([], [1]) for shape in stored)


@pytest.mark.matrix
@pytest.mark.parametrize("way", ["safetensors", "distributed", "in_the_background", "by_renaming"])
def test_other_ways_to_save(replayed, way):
    assert_exact_from(replayed(way), 10)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "arguments",
    [["torch_save"], ["distributed"], ["distributed", "--fsdp"], ["gathered", "--fsdp"]],
    ids=" ".join,
)
def test_two_ranks(replayed, arguments):
    """With `torch_save`, rank 1 never learns from the script that anything is saved."""
    assert_exact_from(replayed(*arguments, ranks=2), 10)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("framework", "ranks"),
    [("trainer", 2), ("trainer_with_adapters", 1), ("lightning", 1), ("zero_2", 2), ("zero_3", 2)],
)
def test_frameworks(replayed, framework, ranks):
    assert_exact_from(replayed(framework, script=FRAMEWORKS, ranks=ranks), 10)


@pytest.mark.matrix
def test_a_save_in_the_middle_of_a_step(replayed):
    assert_exact_from(replayed("between_micro_batches", script=FRAMEWORKS), 10)


@pytest.mark.matrix
def test_a_splice(replayed, monkeypatch):
    monkeypatch.setattr(starts, "_WORTH_A_SPLICE_SECONDS", -1e9)
    assert_exact_from(replayed("torch_save", step=16), 15, "splice")


@pytest.mark.matrix
def test_the_step_that_saves_gives_a_trace_that_equals_the_recording(
    replayed, recorded, cli, tmp_path
):
    assert_exact_from(replayed("torch_save", step=10, options=["-o", tmp_path / "kept"]), 10)
    run = recorded(SCRIPT, "torch_save", options=NO_SNAPSHOTS).run
    assert cli("diff", run, tmp_path / "kept", "--exact").status == 0


@pytest.fixture
def record_here(forker, tmp_path):
    """Record into a folder of the test's own, whose checkpoints it may change."""

    def record(way):
        done = forker.run(SCRIPT, way, cwd=tmp_path, record_into=str(tmp_path / "run"))
        assert done.returncode == 0, done.stderr
        return open_run(tmp_path / "run")

    return record


def plan_for(run, step, **options):
    last_calls = {0: run.rank(0).steps[step].last}
    return ReplayPlan(run, step, run.launches[0], last_calls, ReplayOptions(**options))


def first_start(run, step):
    """The step that a replay would start from, and the notes on the checkpoints after it."""
    plan = plan_for(run, step)
    return starts.candidate_starts(plan)[0].step, plan.notes_on_checkpoints()


def test_without_a_sandbox_no_shortcut_overwrites_a_checkpoint(record_here, monkeypatch):
    run = record_here("torch_save")
    plan = plan_for(run, 12, protected=False)
    assert [start.method for start in starts.candidate_starts(plan)] == ["rerun"]
    assert plan.notes_on_checkpoints()[0].endswith("--unprotected the script would overwrite it.")

    snapshot = starts.RankSnapshot(run.path, run.rank(0).steps[11].events[0].seq, 11, 11)
    monkeypatch.setattr(starts, "_usable_snapshots", lambda _: iter([{0: snapshot}]))
    assert [start.method for start in starts.candidate_starts(plan)] == ["splice", "rerun"]


def test_a_deleted_or_damaged_checkpoint_gives_way_to_an_earlier_one(record_here, tmp_path):
    run = record_here("torch_save")
    assert first_start(run, 21) == (20, [])

    (tmp_path / "saved/20.pt").unlink()
    damaged = tmp_path / "saved/15.pt"
    times = damaged.stat().st_atime_ns, damaged.stat().st_mtime_ns
    damaged.write_bytes(damaged.read_bytes()[:2000])
    os.utime(damaged, ns=times)
    step, notes = first_start(run, 21)
    assert step == 10
    assert notes[0] == "The checkpoint of step 20 was passed over: saved/20.pt is gone."
    assert "saved/15.pt is damaged or unfinished" in notes[1]

    shutil.copy(tmp_path / "saved/5.pt", tmp_path / "saved/10.pt")
    step, notes = first_start(run, 12)
    assert step == 5
    assert notes == ["The checkpoint of step 10 was passed over: saved/10.pt has been overwritten."]


def test_a_file_that_the_job_overwrote_serves_only_its_last_step(record_here):
    run = record_here("to_one_file")
    assert first_start(run, 21) == (20, [])
    step, notes = first_start(run, 12)
    assert step == 0
    assert notes[0].endswith("step 10 was passed over: saved/last.pt has been overwritten.")


def test_weights_without_optimizer_state_are_passed_over(record_here):
    run = record_here("weights_alone")
    step, notes = first_start(run, 12)
    assert step == 0
    assert notes[0].endswith("saved/10.pt lacks the optimizer state.")


@pytest.mark.matrix
def test_a_changed_tensor_that_planning_did_not_read_is_named_by_the_agent(cli, tmp_path):
    shutil.copy(SCRIPT, tmp_path / "train.py")
    done = trace("record", "-o", "run", *NO_SNAPSHOTS, "train.py", "torch_save", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    state = torch.load(tmp_path / "saved/10.pt", weights_only=False)
    state["optimizer"]["state"][0]["exp_avg"][0, 0] += 1
    torch.save(state, tmp_path / "saved/10.pt")

    result = json.loads(cli("replay", "run", "--step", 12, "--format", "json").out)
    assert (result["exact"], result["from_step"]) == (True, 5)
    (failed,) = result["fallbacks"]
    assert failed["reason"] == "on rank 0, the checkpoint lacks the optimizer state of 0.weight"
