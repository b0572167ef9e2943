"""A replay sees the files as the recorded run found them."""

import json
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ranktrace._replay.planning import leftovers
from tests.commands import PROGRAMS, TRACE, ask, run, trace
from tests.replay.test_nodes import refusing
from tests.replay.test_replay import contents


def record(folder, output, *arguments, **variables):
    shutil.copy(PROGRAMS / "resumes.py", folder / "train.py")
    done = trace("record", "-o", output, "train.py", *arguments, cwd=folder, **variables)
    assert done.returncode == 0, done.stderr


@pytest.mark.matrix
def test_each_run_of_a_chain_finds_the_checkpoint_that_it_found(tmp_path):
    record(tmp_path, "first", STOP="4")
    record(tmp_path, "second", STOP="8")
    later = tmp_path / "checkpoints/step_300.pt"
    later.write_text("from a later run")
    before = contents(tmp_path)
    result = ask("replay", "first", "--step", 1, cwd=tmp_path)
    assert (result["exact"], result["method"], result["notes"]) == (True, "rerun", [])
    under_landlock = [sys.executable, *refusing("unshare"), TRACE, "replay", "second", "--step", 1]
    result = json.loads(run(*under_landlock, "--format", "json", cwd=tmp_path).stdout)
    assert (result["exact"], result["method"]) == (True, "rerun")
    assert "Only Python's writes are redirected" in result["notes"][0]
    assert contents(tmp_path) == before


@pytest.mark.matrix
def test_a_snapshot_stands_in_for_an_overwritten_checkpoint(tmp_path):
    record(tmp_path, "first", "--overwrite", STOP="2")
    record(tmp_path, "second", "--overwrite", STOP="8")
    late, early = (ask("replay", "second", "--step", step, cwd=tmp_path) for step in (4, 1))
    assert (late["exact"], late["from_step"]) == (True, 3)
    assert "The recorded run began from checkpoints/last.pt (overwritten)." in late["notes"]
    assert not early["exact"]
    assert early["cause"]["names"] == ["checkpoints/last.pt (overwritten)"]


@pytest.mark.matrix
def test_what_the_script_cannot_make_again_is_shown_to_it(tmp_path):
    record(tmp_path, "run", "--downloads", STOP="2", DOWNLOAD="1")
    result = ask("replay", "run", "--step", 1, cwd=tmp_path)
    assert result["exact"]
    assert "so only checkpoints were hidden" in result["notes"][0]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.new").write_text("")
        (folder / f"{name}.new").replace(folder / name)


def tick():
    time.sleep(0.02)  # the clock of files is coarse
    now = time.time()
    time.sleep(0.02)
    return now


@pytest.fixture
def project(tmp_path):
    """With as much of a run as the search asks for."""
    work, out = tmp_path / "work", tmp_path / "out"
    write(work, "train.py", "data.pt", "ckpt/step_100.pt", "ckpt/step_50.pt", "last.pt", "log.csv")
    write(out, "old.bin")
    began = tick()
    write(work, "ckpt/step_200.pt", "last.pt", "hf/checkpoint-5/config.json", "hf/checkpoint-5/w")
    write(work, "train.py", "settings.yaml", "conf/a.yaml", "lib/__init__.py", "lib/model.py")
    write(work, "traces/other/rank0.h5", "env/pyvenv.cfg", "env/bin/python", "progress.json")
    write(out, "events.bin", "epoch=3-loss=0.25.ckpt")
    with (work / "log.csv").open("a") as log:
        log.write("more")
    ended = tick()
    write(work, "data.pt", "ckpt/step_300.pt", "notes.csv")
    write(out, "epoch=9-loss=0.1.ckpt")
    calls = [("load_file", "data.pt"), ("load_file", "ckpt/step_100.pt")]
    calls += [("save_file", "ckpt/step_200.pt"), ("save_file", "last.pt.tmp")]
    events = [
        SimpleNamespace(kind=kind, seq=seq, step=seq // 2, details={"path": str(work / name)})
        for seq, (kind, name) in enumerate(calls)
    ]
    rank = SimpleNamespace(
        process={"cwd": str(work)},
        file=SimpleNamespace(named_notes=lambda _: [str(work / "train.py")]),
        of_kind=lambda kind: [event for event in events if event.kind == kind],
    )
    command = ["python", "train.py", f"--out={out}"]
    launch = SimpleNamespace(cwd=str(work), command=command, replayed_period=[began, ended])
    return SimpleNamespace(path=work / "traces/run", launches=[launch], ranks={0: rank})


def hidden_in(project):
    root = Path(project.launches[0].cwd).parent
    return {str(Path(path).relative_to(root)) for path in leftovers.find_leftovers(project).paths}


CHECKPOINTS = {
    "out/epoch=3-loss=0.25.ckpt",
    "out/epoch=9-loss=0.1.ckpt",
    "work/ckpt/step_200.pt",
    "work/ckpt/step_300.pt",
    "work/last.pt",
    "work/progress.json",
}


def test_only_what_the_run_and_its_successors_wrote_is_hidden(project):
    if leftovers.birth_time(project.launches[0].cwd) is None:
        pytest.skip("this file system keeps no birth times")
    assert hidden_in(project) == CHECKPOINTS | {"out/events.bin", "work/hf"}


def test_without_birth_times_only_checkpoints_are_hidden(project, monkeypatch):
    monkeypatch.setattr(leftovers, "birth_time", lambda _: None)
    assert hidden_in(project) == CHECKPOINTS | {"work/hf/checkpoint-5"}
