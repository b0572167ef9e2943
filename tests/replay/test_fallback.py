"""Reaching a step from a snapshot, and falling back when that fails."""

import json
import shutil

import h5py
import pytest

import ranktrace
from ranktrace._replay.planning import starts
from tests.commands import PROGRAMS, ask, trace
from tests.corpus.cases import Case

SCRIPT = PROGRAMS / "long_job.py"
SNAPSHOTS = ("--snapshot-every", 7)
FRAMEWORKS = {
    "ddp_accumulation_no_sync": "dry-steps",
    "deepspeed_zero2": "dry-steps",
    "fsdp1_flat_parameters": "dry-steps",
    "fsdp2_fully_shard": "dry-steps",
    "gan_two_optimizers": "dry-steps",
    "hf_trainer_causal_lm": "dry-steps",
    "lightning_ddp": "dry-steps",
    "manual_sgd": "dry-steps",
}


def way(result):
    failed = [(each["method"], each["from_step"]) for each in result["fallbacks"]]
    return [*failed, (result["method"], result["from_step"])]


@pytest.fixture
def replayed(cli):
    return lambda *words: json.loads(cli("replay", *words, "--format", "json").out)


@pytest.fixture
def long_run(monkeypatch):
    """Makes any run count as long."""
    monkeypatch.setattr(starts, "_WORTH_A_SPLICE_SECONDS", -1e9)


def test_dry_steps_restore_all_state_and_give_an_ordinary_trace(recorded, tmp_path, cli):
    folder, kept = recorded(SCRIPT, options=SNAPSHOTS).folder, tmp_path / "kept"
    result = ask("replay", "run", "--step", 38, "--keep", "grads", "-o", kept, cwd=folder)
    assert (result["exact"], way(result), result["fault"]) == (True, [("dry-steps", 35)], None)
    assert result["compared"]["gradient"] == 4 * 2 * 6  # steps, readings in each, parameters

    assert json.loads(cli("show", kept, "--format", "json").out)["steps"] == 39
    assert "aten.addmm.default" in cli("show", kept, "--step", 38).out
    assert "aten." not in cli("show", kept, "--step", 37).out
    assert cli("diff", folder / "run", kept, "--exact").status == 0
    assert cli("check", kept).status == 0

    run = ranktrace.open_run(kept)
    gradient = run.tensor("head.bias", step=38, role="gradient")
    rows = run.fingerprints(step=38).query("name == 'head.bias' and role == 'gradient'")
    assert (gradient**2).sum() ** 0.5 == pytest.approx(rows["norm"].item())


def test_a_splice_crosses_into_the_next_epoch(recorded, replayed, long_run):
    result = replayed(recorded(SCRIPT, options=SNAPSHOTS).run, "--step", 38)
    assert (result["exact"], way(result)) == (True, [("splice", 35)])


@pytest.mark.matrix
def test_augmenting_workers_spoil_a_splice_but_not_dry_steps(recorded, replayed, long_run):
    result = replayed(recorded(SCRIPT, "--workers", options=SNAPSHOTS).run, "--step", 43)
    assert (result["exact"], way(result)) == (True, [("splice", 42), ("dry-steps", 42)])


@pytest.mark.parametrize(
    "part",
    [
        "weights/Net/head.bias",
        pytest.param("optimizers/AdamW/Net/head.bias/state/exp_avg", marks=pytest.mark.matrix),
    ],
)
def test_a_tampered_snapshot_leads_to_an_earlier_one(recorded, replayed, tmp_path, part):
    """Without checksums, as release 0.1.0 wrote it, only the replay can tell."""
    run = shutil.copytree(recorded(SCRIPT, options=SNAPSHOTS).run, tmp_path / "run")
    with h5py.File(run / "rank0.tensors/snapshot-000042.h5", "r+") as file:
        file[part][0] += 1
        del file["checksums"]
    result = replayed(run, "--step", 42)
    assert (result["exact"], way(result)) == (True, [("dry-steps", 42), ("dry-steps", 35)])
    assert "head.bias" in result["fallbacks"][0]["reason"]


def test_a_snapshot_that_fails_its_checksum_is_passed_over_and_named(recorded, replayed, tmp_path):
    run = shutil.copytree(recorded(SCRIPT, options=SNAPSHOTS).run, tmp_path / "run")
    with h5py.File(run / "rank0.tensors/snapshot-000042.h5", "r+") as file:
        file["weights/Net/head.bias"][0] += 1
    result = replayed(run, "--step", 42)
    assert (result["exact"], way(result)) == (True, [("dry-steps", 35)])
    assert any("snapshot-000042.h5" in note for note in result["notes"])


def test_an_unreadable_snapshot_is_passed_over(recorded, replayed, tmp_path):
    run = shutil.copytree(recorded(SCRIPT, options=SNAPSHOTS).run, tmp_path / "run")
    (run / "rank0.tensors/snapshot-000042.h5").write_bytes(b"no HDF5")
    result = replayed(run, "--step", 43)
    assert (result["exact"], way(result)) == (True, [("dry-steps", 35)])


@pytest.mark.matrix
def test_state_that_no_snapshot_holds_needs_a_rerun_and_a_long_one_needs_full(
    recorded, replayed, monkeypatch
):
    run = recorded(SCRIPT, "--hidden", options=("--snapshot-every", 30)).run
    monkeypatch.setattr(starts, "seconds_to_rerun", lambda *_: 3600)
    monkeypatch.setattr(starts, "seconds_saved", lambda *_: 3590)
    result = replayed(run, "--step", 30)
    assert (result["exact"], way(result)) == (False, [("dry-steps", 30)])
    assert result["cause"]["kind"] == "unknown"
    assert any(note.startswith("--full allows a whole re-run") for note in result["notes"])

    result = replayed(run, "--step", 30, "--full")
    assert (result["exact"], way(result)) == (True, [("dry-steps", 30), ("rerun", 0)])


@pytest.mark.matrix
@pytest.mark.parametrize(("case", "method"), FRAMEWORKS.items())
def test_frameworks_replay_from_a_snapshot(tmp_path, case, method):
    folder, script = tmp_path, Case.named(case)
    longer = script.path.read_text().replace("num_train_epochs=2", "num_train_epochs=4")
    (folder / "train.py").write_text(longer)
    options = ["--snapshot-every", 1, "-n", script.facts["ranks"]]
    trace("record", "-o", "run", *options[: 2 if options[-1] == 1 else 4], "train.py", cwd=folder)
    last = ask("show", "run", cwd=folder)["steps"] - 1
    result = ask("replay", "run", "--step", last, cwd=folder)
    assert (result["exact"], result["method"], result["fallbacks"]) == (True, method, [])
    assert result["from_step"] > 3
