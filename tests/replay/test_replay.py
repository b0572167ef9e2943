import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.commands import PROGRAMS, ask, trace

SCRIPT = PROGRAMS / "writes_files.py"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_unseeded_script_replays_exactly_and_no_file_changes(recorded, tmp_path):
    folder = recorded(SCRIPT).folder
    before = contents(folder)
    result = ask("replay", "run", "--step", 2, "-o", tmp_path / "again", cwd=folder)
    assert (result["exact"], result["match"], result["notes"]) == (True, "exact", [])
    assert contents(folder) == before
    assert ask("show", tmp_path / "again", cwd=folder)["steps"] == 3  # it stopped there


def test_the_step_that_crashed_is_the_default_and_crashes_again(recorded):
    folder = recorded(SCRIPT, "--crash", fails=True).folder
    done = trace("replay", "run", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "exception ValueError" in done.stdout
    assert "Step 5 replayed exactly on rank 0." in done.stdout


@pytest.mark.matrix
def test_a_peer_of_a_crashed_rank_replays_too(recorded_case):
    folder = recorded_case("one_rank_crashes_on_bad_label").folder
    result = ask("replay", "run", cwd=folder)
    assert (result["step"], result["exact"], result["ranks"]) == (3, True, [0, 1])
    assert (result["fault"]["kind"], result["fault"]["op"]) == (
        "exception",
        "aten.nll_loss_forward.default",
    )


@pytest.fixture
def own_recording(tmp_path):
    shutil.copy(SCRIPT, tmp_path / "train.py")
    assert trace("record", "-o", "run", "train.py", cwd=tmp_path).returncode == 0
    return tmp_path


def test_changes_are_never_exact(own_recording, recorded):
    folder = own_recording
    assert not ask("diff", "run", recorded(SCRIPT).run, cwd=folder)["equal"]  # it is unseeded

    (folder / "data.txt").write_text("1.000001")
    done = trace("replay", "run", "--step", 3, "--format", "json", cwd=folder)
    result = json.loads(done.stdout)
    assert (done.returncode, result["exact"], result["match"]) == (1, False, "close")
    assert (result["first"]["step"], result["first"]["kind"]) == (2, "input")
    assert (result["cause"]["kind"], result["cause"]["names"]) == ("data", ["data.txt"])

    (folder / "data.txt").unlink()
    script = folder / "train.py"
    script.write_text(script.read_text().replace("step == 4 and", "step == 1 or"))
    done = trace("replay", "run", "--step", 3, cwd=folder)
    assert done.returncode == 1
    assert "Changed since the recording: train.py." in done.stdout
    assert "changed since the recording: train.py" in done.stderr
    assert "ValueError: no such label" in done.stdout


def test_someone_elses_trace_is_not_run_unasked(recorded, tmp_path):
    done = trace(
        "replay", recorded(SCRIPT).run, "--step", 0, cwd=tmp_path, XDG_STATE_HOME=str(tmp_path)
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{Path(sys.executable).name} train.py" in done.stderr
    assert "add --yes" in done.stderr
