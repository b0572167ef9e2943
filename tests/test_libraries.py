"""The programs of tests/programs/libraries, against the logs that their libraries write."""

import json
import re
import sys

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.commands import PROGRAMS, ask, evidence, run, trace

pytestmark = pytest.mark.matrix

STEPS = {"trl_sft": 27, "trl_grpo": 16, "sb3_sac": 150, "pyg_gcn": 40}
every_program = pytest.mark.parametrize("name", STEPS)


def script(name):
    return PROGRAMS / "libraries" / f"{name}.py"


@pytest.fixture
def recording(recorded, name):
    """With snapshots, which a job of real length has by default."""
    return recorded(script(name), options=("--snapshot-every", STEPS[name] // 3))


def exported(table, recording, tmp_path):
    done = trace("export", recording.run, "-o", "tables", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return pd.read_parquet(tmp_path / "tables" / f"{table}.parquet")


def finished_steps(recording, tmp_path):
    steps = exported("steps", recording, tmp_path)
    return steps[steps["ending"] != "tail"]


def last_row_shown(recording):
    """The step, loss, learning rate and gradient norm that end the table of `trace show`."""
    lines = trace("show", "run", cwd=recording.folder).stdout.splitlines()
    rows = [line.split() for line in lines if re.match(r" +\d+ ", line)]
    return [float(cell) for cell in rows[-1][:4]]


@every_program
def test_recording_changes_no_weight(recording, name, tmp_path):
    plain = run(sys.executable, script(name), cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    assert evidence(recording.stdout) == evidence(plain.stdout)


@every_program
def test_there_is_no_gap_and_no_alarm(recording, name):
    shown = ask("show", "run", cwd=recording.folder)
    assert (shown["status"], shown["steps"], shown["warnings"]) == ("complete", STEPS[name], [])

    checked = trace("check", "run", "--format", "json", cwd=recording.folder)
    verdict = json.loads(checked.stdout)
    assert (checked.returncode, verdict["findings"], verdict["warnings"]) == (0, [], [])
    assert {"loss-spike", "exploding-gradients", "non-finite"} <= set(verdict["applied"])


@pytest.mark.parametrize("name", ["trl_sft", "trl_grpo", "pyg_gcn"])
def test_every_batch_is_read(recording, tmp_path):
    """They are dicts of tensors, lists of dicts of strings, and graph objects."""
    events = exported("events", recording, tmp_path)
    batches = events[(events["kind"] == "batch") & events["raised"].isna()]
    assert len(batches) > 0
    for details in batches["details"]:
        assert json.loads(details)["unread"] == []
    assert "same-batch-every-step" in ask("check", "run", cwd=recording.folder)["applied"]


@pytest.mark.parametrize("name", ["trl_sft", "trl_grpo"])
def test_the_figures_are_those_in_trls_log(recording, tmp_path):
    state = json.loads((recording.folder / "output" / "trainer_state.json").read_text())
    log = pd.DataFrame(state["log_history"]).dropna(subset="loss")
    steps = finished_steps(recording, tmp_path)

    assert len(steps) == state["global_step"]
    assert log["grad_norm"].max() > 1, "no step was clipped"
    # GRPO's losses nearly cancel, and the trainer adds them in float32.
    assert_allclose(steps["loss"], log["loss"], rtol=1e-5, atol=1e-7)
    assert_allclose(steps["gradient_norm_before_clipping"], log["grad_norm"], rtol=1e-5)
    assert_allclose(steps["learning_rate"], log["learning_rate"])

    last = log.iloc[-1]
    expected = [last["step"] - 1, last["loss"], last["learning_rate"], last["grad_norm"]]
    assert_allclose(last_row_shown(recording), expected, rtol=1e-3)  # four digits are shown


@pytest.mark.parametrize("name", ["sb3_sac"])
def test_each_of_sacs_optimizers_has_the_figures_in_its_log(recording, tmp_path):
    log = pd.read_csv(recording.folder / "output" / "progress.csv").dropna(subset="train/n_updates")
    updates = exported("updates", recording, tmp_path)
    entropy, critic, actor = (rows for _, rows in updates.groupby("optimizer", sort=False))

    for rows, part in [(entropy, "ent_coef"), (critic, "critic"), (actor, "actor")]:
        assert list(rows["step"] + 1) == list(log["train/n_updates"])
        assert_allclose(rows["loss"], log[f"train/{part}_loss"], rtol=1e-6)
        assert_allclose(rows["learning_rate"], log["train/learning_rate"])
    for rows, part in [(critic, "critic"), (actor, "actor")]:
        logged = log[f"train/{part}_gradient_norm"]
        assert_allclose(rows["gradient_norm_before_clipping"], logged, rtol=1e-5)


@pytest.mark.parametrize("name", ["pyg_gcn"])
def test_the_figures_are_those_in_pygs_log(recording, tmp_path):
    lines = re.findall(r"Step: (\d+), Loss: (\S+), Norm: (\S+)", recording.stdout)
    log = pd.DataFrame(lines, columns=["step", "loss", "norm"]).astype(float)
    steps = finished_steps(recording, tmp_path)

    assert list(steps["step"]) == list(log["step"])
    assert log["norm"].min() < 1 < log["norm"].max(), "only some steps should be clipped"
    # The log has four decimals.
    assert_allclose(steps["loss"], log["loss"], atol=1e-4)
    assert_allclose(steps["gradient_norm_before_clipping"], log["norm"], atol=1e-4)


@every_program
def test_a_late_step_replays_exactly(recording, name):
    step = STEPS[name] - 2
    replayed = ask("replay", "run", "--step", step, cwd=recording.folder)
    assert (replayed["step"], replayed["match"]) == (step, "exact")
    assert (replayed["method"], replayed["fallbacks"]) == ("dry-steps", [])
    assert replayed["from_step"] > 0
